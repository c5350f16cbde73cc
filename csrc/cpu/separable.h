// The CPU's separable matrix product: optional gains across channels, then one matrix or FFT along each axis.
// A thread owns one block of lines at a time. A few planes go through all axes together, to stay in cache.
// A plane is one channel of one item.
#pragma once
#include <algorithm>

#include "cpu/banded_matmul.h"
#include "cpu/fast_transform.h"
#include "cpu/layout.h"
#include "cpu/simd.h"

template <class T>
struct Matrix {
  const T* rows;      // (m, n), or null for the identity
  const T* columns;   // its transpose
  const int* band;    // (m, 2): the range of each row outside which it is zero
  int even_odd_step;  // −1 to apply the even/odd decomposition before the product, 1 after it, or 0
  int even_odd_sign;
  MM_FIELDS(rows, columns, band, even_odd_step, even_odd_sign)
};

// Grids have three axes here. A 2D grid starts with an axis of one node.
template <class T>
struct SeparableProduct {
  const Matrix<T>* matrices;                // (group_count, 3); plane p belongs to the channel group p % group_count
  const FastTransform<T>* fast_transforms;  // likewise, for axes without a matrix, or null
  const T* gains[3];                        // (group_count, source_count, n) per axis, or null
  const T* eigenvalues[3];                  // (n) per axis
  int group_count;
  int source_count;  // 0 without gains
  int source_shape[3];
  int target_shape[3];
  MM_FIELDS(matrices, fast_transforms, gains, eigenvalues, group_count, source_count, source_shape, target_shape)

  bool uses_fft(int axis) const { return fast_transforms && fast_transforms[axis].radices; }
  bool changes_axis(int axis) const { return matrices[axis].rows || uses_fft(axis); }
};

// A matrix multiplies this many lines at once. The last block of a slab also takes the remainder.
constexpr int block_line_count = 48;

inline long long count_nodes(const int* shape, int begin_axis = 0, int end_axis = 3) {
  long long count = 1;
  for (int k = 0; k < 3; ++k)
    if (begin_axis <= k && k < end_axis) count *= shape[k];
  return count;
}

// Returns the size of each thread's own memory, for one block of lines or the gains of a row, in whole registers.
template <class T>
long long count_block_scalars(const SeparableProduct<T>& product) {
  long long count = product.source_count * register_bytes;
  for (int k = 0; k < 3; ++k) {
    if (product.uses_fft(k))
      count = std::max(count, LineTransformer<T>::count_scratch_scalars(product.fast_transforms[k]));
    if (product.matrices[k].even_odd_step)
      count = std::max(count, 2LL * block_line_count * std::max(product.source_shape[k], product.target_shape[k]));
  }
  return count;
}

// Calls visit(i, V()) for vectors V that cover indices 0 to `count`. The last one may overlap the one before it.
template <class T, int W = register_bytes / sizeof(T), class Visit>
MM_INLINE void visit_vectors(int count, Visit visit) {
  if constexpr (W > 1)
    if (count < W) return visit_vectors<T, (W * sizeof(T) > 16 ? W / 2 : 1)>(count, visit);
  for (int i = 0; i < count; i += W) visit(std::min(i, count - W), Vector<T, W>());
}

template <class V, int... I>
MM_INLINE V reverse_lanes(V x, std::integer_sequence<int, I...>) {
  return V{x[sizeof...(I) - 1 - I]...};
}

// Writes row (i, j) of Σ gain × source / eigenvalue, where gains multiply and eigenvalues add across the axes.
template <class T>
MM_INLINE void apply_gains_to_row(const SeparableProduct<T>& product, const T* sources, int group, int i, int j,
                                  T* out, T* row_gains) {
  const int* shape = product.source_shape;
  const int n = shape[2];
  const int source_count = product.source_count;
  const long long source_size = count_nodes(shape);
  for (int source = 0; source < source_count; ++source) {
    const int term = group * source_count + source;
    row_gains[source] = product.gains[0][term * shape[0] + i] * product.gains[1][term * shape[1] + j];
  }
  const T* gains = product.gains[2] + group * source_count * n;
  const T* x = sources + (i * shape[1] + j) * n;
  const T row_eigenvalue = product.eigenvalues[0][i] + product.eigenvalues[1][j];
  const T* eigenvalues = product.eigenvalues[2];
  visit_vectors<T>(n, [&](int l, auto sum) MM_LAMBDA {
    using V = decltype(sum);
    for (int s = 0; s < source_count; ++s)
      if (row_gains[s] != 0)
        sum += row_gains[s] * load_unaligned<V>(gains + s * n + l) * load_unaligned<V>(x + s * source_size + l);
    store_unaligned(out + l, sum / (row_eigenvalue + load_unaligned<V>(eigenvalues + l)));
  });
}

// In each line of n nodes, a node a and its mirror image b become sign × a + b and a − sign × b, and a middle node
// is copied. The lines are the rows of `source` if AreRows, and otherwise its columns.
template <bool AreRows, class T>
void decompose_even_odd(MatrixView<const T> source, MatrixView<T> target, int n, int line_count, T sign) {
  for (int row = 0; row < (AreRows ? line_count : n / 2); ++row) {
    const int mirror_row = AreRows ? row : n - 1 - row;
    visit_vectors<T>(AreRows ? n / 2 : line_count, [&](int i, auto zero) MM_LAMBDA {
      using V = decltype(zero);
      constexpr int lane_count = sizeof(V) / sizeof(T);
      const auto mirror = [](V x) MM_LAMBDA { return AreRows ? reverse_lanes(x, Indices<lane_count>()) : x; };
      const int mirror_i = AreRows ? n - lane_count - i : i;
      const V a = load_unaligned<V>(source.data + row * source.stride + i);
      const V b = mirror(load_unaligned<V>(source.data + mirror_row * source.stride + mirror_i));
      store_unaligned(target.data + row * target.stride + i, sign * a + b);
      store_unaligned(target.data + mirror_row * target.stride + mirror_i, mirror(a - sign * b));
    });
  }
  const auto get_middle = [&](auto view, int line) MM_LAMBDA {
    return view.data + (AreRows ? line * view.stride + n / 2 : n / 2 * view.stride + line);
  };
  if (n % 2)
    for (int line = 0; line < line_count; ++line) *get_middle(target, line) = *get_middle(source, line);
}

// Multiplies a block of lines of n nodes by an (m, n) matrix. The lines are rows or columns, as above.
template <bool AreRows, class T>
void multiply_lines(const Matrix<T>& matrix, MatrixView<const T> source, MatrixView<T> target, int m, int n,
                    int line_count, T* block) {
  const T sign = matrix.even_odd_sign;
  const long long block_stride = AreRows ? std::max(m, n) : line_count;
  if (matrix.even_odd_step < 0) {
    decompose_even_odd<AreRows>(source, {block, block_stride}, n, line_count, sign);
    source = {block, block_stride};
  }
  const MatrixView<T> result = matrix.even_odd_step > 0 ? MatrixView<T>{block, block_stride} : target;
  if (AreRows) BandedMatmul<T, false>{source, {matrix.columns, m}, result, line_count, m, matrix.band}.compute();
  else BandedMatmul<T, true>{{matrix.rows, n}, source, result, m, line_count, matrix.band}.compute();
  if (matrix.even_odd_step > 0) decompose_even_odd<AreRows, T>({block, block_stride}, target, m, line_count, sign);
}

// Applies the matrices or FFTs of `axis` to the middle axis of (plane_count × outer, n, inner).
template <class T>
void multiply_axis(const SeparableProduct<T>& product, int axis, const T* source, T* target, long long first_plane,
                   int plane_count, int outer, int inner, T* block) {
  const int n = product.source_shape[axis];
  const int m = product.target_shape[axis];
  const bool uses_fft = product.uses_fft(axis);
  // Along the last axis a slab is a plane, and its lines are rows. Otherwise it is (n, inner), and they are columns.
  const bool are_rows = inner == 1;
  const int slabs_per_plane = are_rows ? 1 : outer;
  const int lines_per_slab = are_rows ? outer : inner;
  const int lines_per_block = uses_fft ? LineTransformer<T>::width : block_line_count;
  const int blocks_per_slab = std::max((lines_per_slab + (uses_fft ? lines_per_block - 1 : 0)) / lines_per_block, 1);
#pragma omp for schedule(static) collapse(2)
  for (int slab = 0; slab < plane_count * slabs_per_plane; ++slab) {
    for (int index = 0; index < blocks_per_slab; ++index) {
      const long long line = index * lines_per_block;
      const int line_count = index + 1 < blocks_per_slab ? lines_per_block : lines_per_slab - line;
      const T* x = source + 1LL * slab * lines_per_slab * n + line * (are_rows ? n : 1);
      T* out = target + 1LL * slab * lines_per_slab * m + line * (are_rows ? m : 1);
      const int entry = (first_plane + slab / slabs_per_plane) % product.group_count * 3 + axis;
      if (uses_fft) {
        const LineTransformer<T> transformer(product.fast_transforms[entry], n, block);
        if (are_rows) transformer.transform_rows(x, out, line_count);
        else transformer.transform_columns(x, out, inner, line_count);
      } else if (are_rows) {
        multiply_lines<true>(product.matrices[entry], {x, n}, {out, m}, m, n, line_count, block);
      } else {
        multiply_lines<false>(product.matrices[entry], {x, inner}, {out, inner}, m, n, line_count, block);
      }
    }
  }
}

// Writes the axes that `product` changes, in the order with the fewest multiply-adds, and returns their number.
// Exchanging two neighbours shows that this order ascends in (1 − n / m) / (the cost of one result).
template <class T>
int sort_axes(const SeparableProduct<T>& product, int (&axes)[3]) {
  float keys[3] = {};
  int axis_count = 0;
  for (int k = 0; k < 3; ++k) {
    if (!product.changes_axis(k)) continue;
    const int m = product.target_shape[k];
    if (const int* band = product.matrices[k].band) {
      const int tile_end = std::min(m / 2 + int(k < 2 ? 4 : register_bytes / sizeof(T)), m);
      const int term_count = std::max(band[2 * tile_end - 1] - band[m / 2 * 2], 1);
      keys[k] = (1 - float(product.source_shape[k]) / m) / term_count;
    }
    int index = axis_count++;
    for (; index > 0 && keys[axes[index - 1]] > keys[k]; --index) axes[index] = axes[index - 1];
    axes[index] = k;
  }
  return axis_count;
}

// Every thread of a parallel region calls this, with its own `block` of count_block_scalars(product) scalars.
// They share `scratch`, which holds 2 × plane_count × max_plane_size scalars.
template <class T>
void multiply_planes(const SeparableProduct<T>& product, const T* x, T* out, long long first_plane, int plane_count,
                     T* scratch, long long max_plane_size, T* block) {
  int shape[3] = {product.source_shape[0], product.source_shape[1], product.source_shape[2]};
  const long long source_size = count_nodes(shape);
  const T* source = x + first_plane * source_size;
  T* free_buffer = scratch;
  T* used_buffer = scratch + plane_count * max_plane_size;
  if (product.source_count) {
    for (int index = 0; index < plane_count; ++index) {
      const long long plane = first_plane + index;
      const T* sources = x + plane / product.group_count * product.source_count * source_size;
      const int group = plane % product.group_count;
      T* target = free_buffer + index * source_size;
#pragma omp for schedule(static) collapse(2) nowait
      for (int i = 0; i < shape[0]; ++i)
        for (int j = 0; j < shape[1]; ++j)
          apply_gains_to_row(product, sources, group, i, j, target + (i * shape[1] + j) * shape[2], block);
    }
#pragma omp barrier
    source = free_buffer;
    std::swap(free_buffer, used_buffer);
  }
  int axes[3];
  const int axis_count = sort_axes(product, axes);
  for (int pass = 0; pass < axis_count; ++pass) {
    const int axis = axes[pass];
    T* target = pass + 1 < axis_count ? free_buffer : out + first_plane * count_nodes(product.target_shape);
    multiply_axis(product, axis, source, target, first_plane, plane_count, count_nodes(shape, 0, axis),
                  count_nodes(shape, axis + 1), block);
    shape[axis] = product.target_shape[axis];
    source = target;
    std::swap(free_buffer, used_buffer);
  }
}
