// The texels of a batch of images: their central differences, then their values. A pass is a channel, and a task owns
// one packet of its voxels.
#pragma once
#include "kernels/interpolation.h"

template <class T>
struct ImageTexelArguments {
  Extent extent;
  const T* images;  // (batch, passes, *grid)
  T* texels;        // (batch, passes, *grid, 4)
  int slice_axis;   // the outermost nodes repeat along this axis, and are mirrors along the others; or −1
  MM_FIELDS(images, texels, slice_axis)
};

template <class Simd, int D>
struct ImageTexels {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  using Arguments = ImageTexelArguments<T>;
  static constexpr int width = Simd::width;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const Grid<Simd, D> grid(args.extent, 1);
    const long long first_node = (task.item * args.extent.pass_count + task.pass) * grid.scalar_count + task.first_element;
    const T* const image = args.images + first_node;
    const int remaining_count = grid.scalar_count - task.first_element;
    const Real zero = Simd::splat(0);
    Real x[D], texel[4] = {};
    grid.get_coordinates(task.first_element, x);
    const Real value = texel[D] = Simd::load(image, remaining_count);
    MM_UNROLL for (int k = 0; k < D; ++k) {
      const int stride = grid.stride[k];
      const Real next = remaining_count > stride ? Simd::load(image + stride, remaining_count - stride) : zero;
      const Real previous = load_previous(image, task.first_element, stride, remaining_count);
      const Real last_node = Simd::splat(grid.shape[k] - 1);
      const Real difference = (x[k] < last_node ? next : value) - (x[k] > zero ? previous : value);
      const Real edge_factor = Simd::splat(k == args.slice_axis ? 0.5 : 0);
      texel[k] = difference * ((x[k] > zero) & (x[k] < last_node) ? Simd::splat(0.5) : edge_factor);
    }
    Simd::transpose(texel);
    Simd::store_texels(args.texels + 4 * first_node, texel, remaining_count);
  }

  // Returns the values `stride` before those at `image`. Lanes that have none get any value of the image.
  static MM_INLINE Real load_previous(const T* image, int first_element, int stride, int remaining_count) {
    if (first_element >= stride) return Simd::load(image - stride, remaining_count);
    const Real zero = Simd::splat(0);
    const Real index = Simd::iota() + T(first_element - stride);
    Real low, high;
    const auto is_valid = (index > zero) & (Simd::iota() < Simd::splat(remaining_count));
    Simd::gather_pairs(image - first_element, Simd::truncate(is_valid ? index : zero), low, high);
    return low;
  }
};
