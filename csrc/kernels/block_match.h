// The squared correlation of two images in small blocks under an affine map, and the Gauss-Newton terms of a shift of
// each block. A task owns one packet of blocks, and the grid is that of the blocks.
#pragma once
#include "kernels/interpolation.h"

template <class T>
struct BlockMatchArguments {
  Extent extent;
  const T* fixed;     // (batch, *fixed grid), with NaN where there is no data
  const T* moving;    // (batch, *moving grid), likewise
  const T* matrices;  // (batch, D, D + 1): from voxels of `fixed` to those of `moving`
  T* terms;           // (batch, 2 + D + D², *grid): the weight, the squared correlation, the gradient, the Hessian
  int block_size;     // cells along each axis
  int fixed_depth, fixed_height, fixed_width;  // the depth is unused in 2D
  int moving_depth, moving_height, moving_width;
  MM_FIELDS(fixed, moving, matrices, terms, block_size, fixed_depth, fixed_height, fixed_width, moving_depth,
            moving_height, moving_width)
};

template <class Simd, int D>
struct BlockMatch {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  using Arguments = BlockMatchArguments<T>;
  static constexpr int width = Simd::width;
  // The variables are the warped value, the fixed value, and the fixed image's derivative along each axis.
  static constexpr int variable_count = 2 + D;
  static constexpr T variance_epsilon = T(1e-4);
  static constexpr T min_divisor = T(1e-6);

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const Grid<Simd, D> blocks(args.extent, 1);
    const auto fixed_grid = make_grid(args.fixed_depth, args.fixed_height, args.fixed_width);
    const auto moving_grid = make_grid(args.moving_depth, args.moving_height, args.moving_width);
    const T* const fixed = args.fixed + task.item * fixed_grid.scalar_count;
    const T* const moving = args.moving + task.item * moving_grid.scalar_count;
    const T* const matrix = args.matrices + task.item * D * (D + 1);
    const Real zero = Simd::splat(0);
    const Real one = Simd::splat(1);

    // The blocks are spread evenly from the first cell to the last.
    Real first_cell[D];
    int block_shape[D];
    int cell_count = 1;
    blocks.get_coordinates(task.first_element, first_cell);
    MM_UNROLL for (int k = 0; k < D; ++k) {
      const int axis_cell_count = fixed_grid.shape[k] - 1;
      block_shape[k] = args.block_size < axis_cell_count ? args.block_size : axis_cell_count;
      cell_count *= block_shape[k];
      const T gap_count = blocks.shape[k] > 1 ? blocks.shape[k] - 1 : 1;
      first_cell[k] =
          Simd::to_real(Simd::truncate((first_cell[k] * T(axis_cell_count - block_shape[k]) + T(0.5)) / gap_count));
    }

    Real weight_sum = zero;
    Real sums[variable_count] = {};
    Real products[variable_count][variable_count] = {};  // the lower triangle
    int offset[D] = {};
    MM_ROLLED for (int cell = 0; cell < cell_count; ++cell) {
      Real x[D], y[D];
      Real weight = one;
      MM_UNROLL for (int k = 0; k < D; ++k) x[k] = first_cell[k] + (offset[k] + T(0.5));
      MM_UNROLL for (int j = 0; j < D; ++j) {
        y[j] = Simd::splat(matrix[j * (D + 1) + D]);
        MM_UNROLL for (int k = 0; k < D; ++k) y[j] += matrix[j * (D + 1) + k] * x[k];
        // The weight falls to 0 over the outer half of an edge cell, so that the terms are continuous.
        const Real distance_to_end = T(moving_grid.shape[j] - 1) - y[j];
        const Real ramp = T(2) * (y[j] < distance_to_end ? y[j] : distance_to_end);
        weight *= ramp > one ? one : ramp > zero ? ramp : zero;
      }
      const auto target = sample_image(fixed, fixed_grid, x);
      Real values[variable_count] = {sample_image(moving, moving_grid, y).value - T(0.5), target.value - T(0.5)};
      MM_UNROLL for (int k = 0; k < D; ++k) values[2 + k] = target.derivative[k];
      const Real total = values[0] + values[1];  // NaN if either image has no data
      weight = total == total ? weight : zero;
      weight_sum += weight;
      MM_UNROLL for (int i = 0; i < variable_count; ++i) {
        values[i] = total == total ? values[i] : zero;
        const Real weighted = weight * values[i];
        sums[i] += weighted;
        MM_UNROLL for (int j = 0; j <= i; ++j) products[i][j] += weighted * values[j];
      }
      bool has_carry = true;
      MM_UNROLL for (int k = D - 1; k >= 0; --k) {
        offset[k] += has_carry;
        has_carry = offset[k] == block_shape[k];
        if (has_carry) offset[k] = 0;
      }
    }

    const Real inverse_weight = one / (weight_sum + min_divisor);
    Real covariance[variable_count][variable_count];
    MM_UNROLL for (int i = 0; i < variable_count; ++i) {
      MM_UNROLL for (int j = 0; j <= i; ++j)
        covariance[i][j] = covariance[j][i] = (products[i][j] - sums[i] * sums[j] * inverse_weight) * inverse_weight;
    }
    const Real warped_variance = covariance[0][0] > zero ? covariance[0][0] : zero;
    const Real fixed_variance = covariance[1][1] > zero ? covariance[1][1] : zero;
    const Real inverse_variance = one / (fixed_variance + min_divisor);
    const Real gain = covariance[1][0] * inverse_variance;  // of the regression of the warped values on the fixed ones
    const Real scale =
        weight_sum / (T(cell_count) * (warped_variance + variance_epsilon) * (fixed_variance + variance_epsilon));
    const Real squared_correlation = gain * covariance[1][0] / (warped_variance + min_divisor);

    const auto store_term = [&](int channel, Real value) MM_LAMBDA {
      Simd::store(args.terms + (task.item * (2 + D + D * D) + channel) * args.extent.element_count + task.first_element,
                  value, args.extent.element_count - task.first_element);
    };
    store_term(0, scale * warped_variance * fixed_variance);
    store_term(1, squared_correlation < one ? squared_correlation : one);
    const Real factor = scale * covariance[1][0];
    MM_UNROLL for (int j = 0; j < D; ++j) {
      store_term(2 + j, factor * (covariance[2 + j][0] - gain * covariance[2 + j][1]));
      MM_UNROLL for (int k = 0; k < D; ++k) {
        const Real explained = covariance[2 + j][1] * covariance[2 + k][1] * inverse_variance;
        store_term(2 + D + j * D + k, factor * gain * (covariance[2 + j][2 + k] - explained));
      }
    }
  }

  static MM_INLINE Grid<Simd, D> make_grid(int depth, int height, int row_length) {
    const int shape[] = {depth, height, row_length};
    Extent extent{};
    MM_UNROLL for (int k = 0; k < D; ++k) extent.grid_shape[k] = extent.item_shape[k] = shape[3 - D + k];
    return {extent, 1};
  }

  static MM_INLINE Sample<Real, D> sample_image(const T* image, const Grid<Simd, D>& grid, const Real (&x)[D]) {
    constexpr int pair_count = 1 << (D - 1);  // of corners that are adjacent in memory
    Cell<Simd, D> cell;
    grid.locate_cell(x, cell);
    Real corners[2 * pair_count];
    MM_UNROLL for (int c = 0; c < pair_count; ++c)
      Simd::gather_pairs(image + grid.corner_offset[c], cell.offset, corners[c], corners[c + pair_count]);
    return interpolate_corners<false>(cell.fraction, [&](int c) MM_LAMBDA { return corners[c]; });
  }
};
