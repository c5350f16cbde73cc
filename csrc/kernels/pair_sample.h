// Samples one image of a pair at the displaced voxels of the other, for the kernels of a loss.
// A task owns one packet of voxels. Pass 0 warps the moving image, and pass 1 the fixed one.
#pragma once
#include "kernels/interpolation.h"

// Loads and stores one task's packet in buffers of (batch, 2, channel_count, *grid).
template <class Simd>
struct ChannelAccessor {
  using T = typename Simd::T;
  const long long pass_index;  // into batch × 2
  const long long node_count;
  const int first_node;
  const int remaining_count;

  MM_INLINE ChannelAccessor(const Extent& extent, const Task<T>& task)
      : pass_index(2 * task.item + task.pass),
        node_count(extent.element_count),
        first_node(task.first_element),
        remaining_count(extent.element_count - first_node) {}
  MM_INLINE typename Simd::Real load(const T* buffer, int channel_count, int channel) const {
    return Simd::load(buffer + (pass_index * channel_count + channel) * node_count + first_node, remaining_count);
  }
  MM_INLINE void store(T* buffer, int channel_count, int channel, typename Simd::Real x) const {
    Simd::store(buffer + (pass_index * channel_count + channel) * node_count + first_node, x, remaining_count);
  }
  // Loads from (batch, *grid).
  MM_INLINE typename Simd::Real load_shared(const T* buffer) const {
    return Simd::load(buffer + pass_index / 2 * node_count + first_node, remaining_count);
  }
  template <class Real>
  MM_INLINE void store_moments(T* moments, Real weight, Real warped, Real target) const {
    store(moments, 3, 0, weight * warped);
    store(moments, 3, 1, weight * warped * warped);
    store(moments, 3, 2, weight * warped * target);
  }
};

template <class Simd, int D>
struct PairSampler {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  const ChannelAccessor<Simd> io;
  const Grid<Simd, D> grid;
  Cell<Simd, D> cell;
  Real weight;
  Real gradient_scale[D];  // ∂x/∂displacement, which falls linearly to zero within one cell beyond the grid

  // `args` has `weights` (batch, *grid) and `displacement` (batch, 2, D, *grid). `scales` are the item's voxels per
  // unit of displacement.
  template <class Arguments>
  MM_INLINE PairSampler(const Arguments& args, const Extent& extent, const Task<T>& task, const T* scales)
      : io(extent, task), grid(extent, 4) {
    Real x[D];
    grid.get_coordinates(task.first_element, x);
    MM_UNROLL for (int k = 0; k < D; ++k) {
      const T scale = scales[k];
      x[k] += scale * io.load(args.displacement, D, k);
      const Real low_margin = x[k] + 1;
      const Real high_margin = T(grid.shape[k]) - x[k];
      const Real margin = low_margin < high_margin ? low_margin : high_margin;
      gradient_scale[k] = scale * (margin < 0 ? Simd::splat(0) : margin < 1 ? margin : Simd::splat(1));
    }
    grid.locate_cell(x, cell);
    weight = io.load_shared(args.weights);
  }

  // Returns a channel of the warped image, and its derivative by the displacement. `texels` is
  // (batch, 2, channel_count, *grid, 4).
  MM_INLINE Sample<Real, D> sample_channel(const T* texels, int channel_count, int channel) const {
    Real source[4], derivative[D][4];
    const long long source_index = (io.pass_index ^ 1) * channel_count + channel;
    sample_texels(texels + source_index * grid.scalar_count, grid, cell, source, derivative);
    Sample<Real, D> sample{source[D], {}};
    // The interpolant's derivative jumps from cell to cell, and an optimiser amplifies rounding errors at every
    // jump. Its blend with the central difference is continuous, with nearly the same integral over each cell.
    MM_UNROLL for (int k = 0; k < D; ++k) {
      const Real f = cell.fraction[k];
      sample.derivative[k] = gradient_scale[k] * (source[k] + 6 * f * (1 - f) * (derivative[k][D] - source[k]));
    }
    return sample;
  }
};
