// A separable product whose tables may differ from item to item: one kernel for the gains, and one for each axis.
// A pass is a channel of the result. The tables are padded with zeros to the largest grid, so the result is zero
// beyond an item's own axis. Both kernels are scalar code.
#pragma once
#include "kernels/task.h"

constexpr int product_tile_size = 4;  // results of one task

template <class T>
struct AxisProductArguments {
  Extent extent;
  const T* x;                 // (batch, passes, outer_count, n, inner_count)
  T* out;                     // (batch, passes, outer_count, m, inner_count)
  const T* columns;           // (matrices, n, m padded to whole tiles): the transposed matrices
  const int* bands;           // (matrices, padded m, 2): the range outside which a row is zero; its ends never decrease
  const int* matrix_indices;  // (geometries, group_count); pass p belongs to the group p % group_count
  const int* geometries;      // (batch), or null if there is only one
  int group_count;
  int outer_count;
  int n;
  int m;
  int inner_count;
  MM_FIELDS(x, out, columns, bands, matrix_indices, geometries, group_count, outer_count, n, m, inner_count)
};

template <class T>
struct GainArguments {
  Extent extent;
  const T* x;             // (batch, source_count, *grid)
  T* out;                 // (batch, passes, *grid)
  const T* gains;         // (geometries, passes × source_count + 1, Σ grid): axis after axis; the eigenvalues are last
  const int* geometries;  // as above
  int source_count;
  MM_FIELDS(x, out, gains, geometries, source_count)
};

// A task owns a tile along the axis, or across it if it is the last. Adjacent tasks then access adjacent addresses.
template <class Scalar>
struct AxisProduct {
  using T = Scalar;
  using Arguments = AxisProductArguments<T>;
  static constexpr int width = 1;
  static constexpr int size = product_tile_size;
  struct alignas(16) Tile {
    T values[size];
  };

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const int geometry = args.geometries ? args.geometries[task.item] : 0;
    const long long matrix = args.matrix_indices[geometry * args.group_count + task.pass % args.group_count];
    const int padded_m = (args.m + size - 1) / size * size;
    const T* const columns = args.columns + matrix * args.n * padded_m;
    const int* const bands = args.bands + 2 * matrix * padded_m;
    const long long line_offset = (task.item * args.extent.pass_count + task.pass) * args.outer_count * args.inner_count;
    const T* const x = args.x + line_offset * args.n;
    T* const out = args.out + line_offset * args.m;
    T sums[size] = {};
    if (args.inner_count == 1) {
      const int first_row = task.first_element / args.m * size;
      const int j = task.first_element % args.m;
      const int row_count = args.outer_count - first_row;
      const int end = bands[2 * j + 1];
      for (int l = bands[2 * j]; l < end; ++l) {
        const T entry = columns[l * padded_m + j];
        MM_UNROLL for (int r = 0; r < size; ++r)
          if (r < row_count) sums[r] += entry * x[(first_row + r) * args.n + l];
      }
      MM_UNROLL for (int r = 0; r < size; ++r)
        if (r < row_count) out[(first_row + r) * args.m + j] = sums[r];
    } else {
      const int tile = task.first_element / args.inner_count;
      const int i = task.first_element % args.inner_count;
      const int slab = tile / (padded_m / size);
      const int j = tile % (padded_m / size) * size;
      if (slab >= args.outer_count) return;
      const int end = bands[2 * (j + size) - 1];
      for (int l = bands[2 * j]; l < end; ++l) {
        const Tile entries = *reinterpret_cast<const Tile*>(columns + l * padded_m + j);
        const T value = x[(slab * args.n + l) * args.inner_count + i];
        MM_UNROLL for (int r = 0; r < size; ++r) sums[r] += entries.values[r] * value;
      }
      MM_UNROLL for (int r = 0; r < size; ++r)
        if (j + r < args.m) out[(slab * args.m + j + r) * args.inner_count + i] = sums[r];
    }
  }
};

// Writes Σ source × Π gains / Σ eigenvalues, where Π and the second Σ run over the axes. A task owns one node.
template <class Scalar, int D>
struct Gains {
  using T = Scalar;
  using Arguments = GainArguments<T>;
  static constexpr int width = 1;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const Extent& extent = args.extent;
    int row_length = 0;
    MM_UNROLL for (int k = 0; k < D; ++k) row_length += extent.grid_shape[k];
    int columns[D];  // of this node in a row of `gains`
    int node = task.first_element;
    int axis_start = row_length;
    MM_UNROLL for (int k = D - 1; k >= 0; --k) {
      axis_start -= extent.grid_shape[k];
      columns[k] = axis_start + node % extent.grid_shape[k];
      node /= extent.grid_shape[k];
    }
    const int term_count = extent.pass_count * args.source_count;
    const long long geometry = args.geometries ? args.geometries[task.item] : 0;
    const T* const gains = args.gains + geometry * (term_count + 1) * row_length;
    T sum = 0;
    for (int source = 0; source < args.source_count; ++source) {
      T term = args.x[(task.item * args.source_count + source) * extent.element_count + task.first_element];
      MM_UNROLL for (int k = 0; k < D; ++k)
        term *= gains[(task.pass * args.source_count + source) * row_length + columns[k]];
      sum += term;
    }
    T eigenvalue = 0;
    MM_UNROLL for (int k = 0; k < D; ++k) eigenvalue += gains[term_count * row_length + columns[k]];
    args.out[(task.item * extent.pass_count + task.pass) * extent.element_count + task.first_element] = sum / eigenvalue;
  }
};
