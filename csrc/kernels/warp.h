// Samples an image at x + displacement, and the adjoint. A task owns one packet of voxels, in every channel.
#pragma once
#include "kernels/interpolation.h"

// The adjoint's accumulator is the gradient of `image`, or null if that is not needed.
template <class T>
struct WarpArguments {
  Extent extent;
  const T* image;         // (batch, channel_count, *grid)
  const T* displacement;  // (batch, D, *grid)
  T* warped;              // like `image`; the adjoint reads its gradient here
  T* grad_displacement;   // like `displacement`; null except in the adjoint
  int channel_count;
  int is_nearest;
  MM_FIELDS(image, displacement, warped, grad_displacement, channel_count, is_nearest)
};

// The cells that contain x + displacement, for one packet of voxels.
template <class Simd, int D>
struct SampleLocation {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  const Grid<Simd, D> grid;
  Cell<Simd, D> cell;

  MM_INLINE SampleLocation(const Extent& extent, int first_node, const Real (&displacement)[D], bool is_nearest)
      : grid(extent, 1) {
    Real x[D];
    grid.get_coordinates(first_node, x);
    MM_UNROLL for (int k = 0; k < D; ++k) x[k] += displacement[k];
    grid.locate_cell(x, cell);
    if (is_nearest) {
      const Real zero = Simd::splat(0);
      const Real one = Simd::splat(1);
      const Real half = Simd::splat(0.5);
      MM_UNROLL for (int k = 0; k < D; ++k) {
        // Ties go to the even node, and a NaN stays.
        const Real f = cell.fraction[k];
        const Real is_tie_at_odd_node = Simd::to_real(Simd::truncate(f == half ? x[k] : zero) & 1);
        cell.fraction[k] = f > half ? one : f <= half ? is_tie_at_odd_node : f;
        cell.inside[k] = zero;
      }
    }
  }

  MM_INLINE Sample<Real, D> sample_channel(const T* channel) const {
    constexpr int pair_count = 1 << (D - 1);  // of corners that are adjacent in memory
    Real corners[2 * pair_count];
    MM_UNROLL for (int c = 0; c < pair_count; ++c)
      Simd::gather_pairs(channel + grid.corner_offset[c], cell.offset, corners[c], corners[c + pair_count]);
    auto sample = interpolate_corners<true>(cell.fraction, [&](int c) MM_LAMBDA { return corners[c]; });
    MM_UNROLL for (int k = 0; k < D; ++k) sample.derivative[k] *= cell.inside[k];
    return sample;
  }
};

template <class Simd, int D, class T>
MM_INLINE SampleLocation<Simd, D> locate_sample(const WarpArguments<T>& args, const Task<T>& task) {
  const int node_count = args.extent.element_count;
  typename Simd::Real displacement[D];
  MM_UNROLL for (int k = 0; k < D; ++k)
    displacement[k] = Simd::load(args.displacement + (task.item * D + k) * node_count + task.first_element,
                                 node_count - task.first_element);
  return {args.extent, task.first_element, displacement, args.is_nearest != 0};
}

template <class Simd, int D>
struct Warp {
  using T = typename Simd::T;
  using Arguments = WarpArguments<T>;
  static constexpr int width = Simd::width;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const auto location = locate_sample<Simd, D>(args, task);
    for (int channel = 0; channel < args.channel_count; ++channel) {
      const long long offset = (task.item * args.channel_count + channel) * args.extent.element_count;
      Simd::store(args.warped + offset + task.first_element, location.sample_channel(args.image + offset).value,
                  args.extent.element_count - task.first_element);
    }
  }
};

template <class Simd, int D>
struct WarpAdjoint {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  using Arguments = WarpArguments<T>;
  static constexpr int width = Simd::width;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const auto location = locate_sample<Simd, D>(args, task);
    const long long node_count = args.extent.element_count;
    const int remaining_count = args.extent.element_count - task.first_element;
    Real grad_displacement[D] = {};
    for (int channel = 0; channel < args.channel_count; ++channel) {
      const long long offset = (task.item * args.channel_count + channel) * node_count;
      const Real grad = Simd::load(args.warped + offset + task.first_element, remaining_count);
      const auto sample = location.sample_channel(args.image + offset);
      MM_UNROLL for (int k = 0; k < D; ++k) grad_displacement[k] += grad * sample.derivative[k];
    }
    MM_UNROLL for (int k = 0; k < D; ++k)
      Simd::store(args.grad_displacement + (task.item * D + k) * node_count + task.first_element, grad_displacement[k],
                  remaining_count);
    if (!task.accumulator) return;
    for (int channel = 0; channel < args.channel_count; ++channel) {
      const long long offset = (task.item * args.channel_count + channel) * node_count;
      const Real grad = Simd::load(args.warped + offset + task.first_element, remaining_count);
      distribute_to_corners(location.cell.fraction, grad, [&](int c, Real x) MM_LAMBDA {
        Simd::scatter_add(task.accumulator + channel * node_count + location.grid.corner_offset[c],
                          location.cell.offset, x);
      });
    }
  }
};
