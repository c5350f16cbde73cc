// Bi- and trilinear interpolation and its transpose, for any SimdPacket. Coordinates are clamped to the grid.
#pragma once
#include "kernels/task.h"

template <class Simd, int D>
struct Cell {
  typename Simd::Int offset;  // of the lowest corner
  typename Simd::Real fraction[D];
  typename Simd::Real inside[D];  // ∂fraction/∂x: 1, or 0 where x was clamped
};

template <class Simd, int D>
struct Grid {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  int shape[D];         // of the item
  int padded_shape[D];  // of its buffer
  int stride[D];
  int corner_offset[1 << D];  // within a cell; axis k is bit k of the index
  int scalar_count;           // of the whole grid

  MM_INLINE Grid(const Extent& extent, int scalars_per_node) : scalar_count(scalars_per_node) {
    MM_UNROLL for (int k = D - 1; k >= 0; --k) {
      stride[k] = scalar_count;
      shape[k] = extent.item_shape[k];
      padded_shape[k] = extent.grid_shape[k];
      scalar_count *= padded_shape[k];
    }
    MM_UNROLL for (int c = 0; c < 1 << D; ++c) {
      corner_offset[c] = 0;
      MM_UNROLL for (int k = 0; k < D; ++k) corner_offset[c] += (c >> k & 1) * stride[k];
    }
  }

  // Writes the coordinates of one packet of nodes, from the flat index `first_node` on.
  MM_INLINE void get_coordinates(unsigned first_node, Real (&x)[D]) const {
    Real carry = Simd::iota();
    MM_UNROLL for (int k = D - 1; k > 0; --k) {
      const int node = first_node % unsigned(padded_shape[k]);
      x[k] = T(node) + carry;
      first_node /= unsigned(padded_shape[k]);
      carry = Simd::splat(0);
      if (Simd::width > 1 && node + Simd::width > padded_shape[k]) {
        carry = Simd::to_real(Simd::truncate(x[k] / T(padded_shape[k])));
        x[k] -= carry * T(padded_shape[k]);
      }
    }
    x[0] = T(first_node) + carry;
  }

  // A NaN fails every comparison, so it gets a valid cell and a NaN fraction.
  MM_INLINE void locate_cell(const Real (&x)[D], Cell<Simd, D>& cell) const {
    const Real zero = Simd::splat(0);
    typename Simd::Int offset{};
    MM_UNROLL for (int k = 0; k < D; ++k) {
      const Real last_node = Simd::splat(shape[k] - 1);
      const Real last_cell = Simd::splat(shape[k] - 2);
      const Real clamped_or_zero = x[k] > zero ? x[k] : zero;
      const Real clamped_or_nan = zero > x[k] ? zero : x[k];
      const auto node = Simd::truncate(clamped_or_zero < last_cell ? clamped_or_zero : last_cell);
      offset += node * stride[k];
      cell.fraction[k] = (last_node < clamped_or_nan ? last_node : clamped_or_nan) - Simd::to_real(node);
      cell.inside[k] = (x[k] > zero) & (x[k] < last_node) ? Simd::splat(1) : zero;
    }
    cell.offset = offset;
  }
};

// An interpolated value and its spatial derivative along each axis.
template <class Real, int D>
struct Sample {
  Real value, derivative[D];
};

// Interpolates load_corner(c). With ExactAtNodes, a node returns its own bits even beside a NaN or an infinity.
template <bool ExactAtNodes, int Axis = 0, class Real, int D, class LoadCorner>
MM_INLINE Sample<Real, D> interpolate_corners(const Real (&fraction)[D], LoadCorner load_corner, int c = 0) {
  if constexpr (Axis == D) {
    return {load_corner(c), {}};
  } else {
    auto result = interpolate_corners<ExactAtNodes, Axis + 1>(fraction, load_corner, c);
    const auto high = interpolate_corners<ExactAtNodes, Axis + 1>(fraction, load_corner, c | 1 << Axis);
    const Real f = fraction[Axis];
    MM_UNROLL for (int k = Axis + 1; k < D; ++k)
      result.derivative[k] += f * (high.derivative[k] - result.derivative[k]);
    result.derivative[Axis] = high.value - result.value;
    const Real interpolated = result.value + f * result.derivative[Axis];
    if constexpr (ExactAtNodes) result.value = f == 0 ? result.value : f == 1 ? high.value : interpolated;
    else result.value = interpolated;
    return result;
  }
}

// Interpolates the four channels of a grid of texels in `cell`, with their derivatives along each axis.
template <class Simd, int D>
MM_INLINE void sample_texels(const typename Simd::T* texels, const Grid<Simd, D>& grid, const Cell<Simd, D>& cell,
                             typename Simd::Real (&value)[4], typename Simd::Real (&derivative)[D][4]) {
  MM_UNROLL for (int q = 0; q < 4; ++q) {
    typename Simd::Real fraction[D];
    MM_UNROLL for (int k = 0; k < D; ++k) fraction[k] = Simd::broadcast_to_quarter(cell.fraction[k], q);
    const auto sample = interpolate_corners<false>(
        fraction, [&](int c) MM_LAMBDA { return Simd::load_quarter(texels + grid.corner_offset[c], cell.offset, q); });
    value[q] = sample.value;
    MM_UNROLL for (int k = 0; k < D; ++k) derivative[k][q] = sample.derivative[k];
  }
  Simd::transpose(value);
  MM_UNROLL for (int k = 0; k < D; ++k) Simd::transpose(derivative[k]);
}

// The transpose of interpolate_corners: calls add_to_corner(c, x × the weight of corner c) for each corner.
template <int Axis = 0, class Real, int D, class AddToCorner>
MM_INLINE void distribute_to_corners(const Real (&fraction)[D], Real x, AddToCorner add_to_corner, int c = 0) {
  if constexpr (Axis == D) {
    add_to_corner(c, x);
  } else {
    const Real high = fraction[Axis] * x;
    distribute_to_corners<Axis + 1>(fraction, x - high, add_to_corner, c);
    distribute_to_corners<Axis + 1>(fraction, high, add_to_corner, c | 1 << Axis);
  }
}
