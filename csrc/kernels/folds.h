// Marks the cells with a corner whose one-sided Jacobian determinant is not positive.
// A task owns one packet of cells, each indexed by its lowest corner.
#pragma once
#include "kernels/interpolation.h"

template <class T>
struct FoldArguments {
  Extent extent;
  const T* displacement;  // (batch, D, *grid)
  T* fold_mask;           // (batch, *grid): 1 or 0
  MM_FIELDS(displacement, fold_mask)
};

template <class Simd, int D>
struct Folds {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  using Arguments = FoldArguments<T>;
  static constexpr int width = Simd::width;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const Grid<Simd, D> grid(args.extent, 1);
    const Real zero = Simd::splat(0);
    const Real one = Simd::splat(1);
    const int remaining_count = args.extent.element_count - task.first_element;
    Real displacement[1 << D][D];  // at each corner
    MM_UNROLL for (int c = 0; c < 1 << D; ++c) {
      MM_UNROLL for (int k = 0; k < D; ++k) {
        const T* component = args.displacement + (task.item * D + k) * args.extent.element_count + task.first_element;
        displacement[c][k] = remaining_count > grid.corner_offset[c]
            ? Simd::load(component + grid.corner_offset[c], remaining_count - grid.corner_offset[c])
            : zero;
      }
    }
    Real is_folded = zero;
    MM_UNROLL for (int c = 0; c < 1 << D; ++c) {
      Real jacobian[D][D];
      MM_UNROLL for (int j = 0; j < D; ++j) {
        MM_UNROLL for (int k = 0; k < D; ++k)
          jacobian[j][k] = displacement[c | 1 << j][k] - displacement[c & ~(1 << j)][k];
        jacobian[j][j] += one;
      }
      is_folded = compute_determinant(jacobian) > zero ? is_folded : one;
    }
    // The last node of an axis is the lowest corner of no cell.
    Real x[D];
    grid.get_coordinates(task.first_element, x);
    MM_UNROLL for (int k = 0; k < D; ++k) is_folded = x[k] < Simd::splat(grid.shape[k] - 1) ? is_folded : zero;
    Simd::store(args.fold_mask + task.item * args.extent.element_count + task.first_element, is_folded,
                remaining_count);
  }

  static MM_INLINE Real compute_determinant(const Real (&m)[D][D]) {
    if constexpr (D == 2) {
      return m[0][0] * m[1][1] - m[0][1] * m[1][0];
    } else {
      return m[0][0] * (m[1][1] * m[2][2] - m[1][2] * m[2][1]) + m[0][1] * (m[1][2] * m[2][0] - m[1][0] * m[2][2]) +
             m[0][2] * (m[1][0] * m[2][1] - m[1][1] * m[2][0]);
    }
  }
};
