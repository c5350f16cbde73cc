// The product of a banded matrix and a dense one, in tiles that stay in registers.
#pragma once
#include <algorithm>

#include "cpu/simd.h"

#if defined(__AVX512F__)
constexpr int register_bytes = 64;
#elif defined(__AVX2__)
constexpr int register_bytes = 32;
#else
constexpr int register_bytes = 16;
#endif

// Row-major values whose rows are `stride` apart.
template <class T>
struct MatrixView {
  T* data;
  long long stride;
};

// c (m, n) = a × b. The band is that of the rows of a if IsLeftBanded, and otherwise that of the columns of b.
template <class T, bool IsLeftBanded>
struct BandedMatmul {
  MatrixView<const T> a, b;
  MatrixView<T> c;
  int m, n;
  const int* band;

  // Uses vectors of at most W lanes. The last one overlaps finished columns, and writes the same values again.
  template <int W = register_bytes / sizeof(T)>
  void compute() const {
    if constexpr (W * sizeof(T) < 16) {
      for (int j = 0; j < n; ++j) compute_panel<T, 4, 1>(0, j);
    } else if (n < W) {
      compute<W / 2>();
    } else {
      using V = Vector<T, W>;
      for (int j = 0; j < n;) {
        const int remaining_count = (n - j + W - 1) / W;
        int vector_count = remaining_count == 4 ? 2 : std::min(remaining_count, 3);  // 2 + 2 is faster than 3 + 1
        // A wide tile loads less for each multiply-add, but multiplies more zeros of a narrow band.
        if (!IsLeftBanded && vector_count > 1 &&
            4 * count_terms(j, std::min(j + vector_count * W, n)) > 5 * count_terms(j, j + W))
          vector_count = 1;
        if (vector_count == 3) compute_panel<V, 4, 3>(0, j);
        else if (vector_count == 2) compute_panel<V, 6, 2>(0, j);
        else compute_panel<V, 8, 1>(0, std::min(j, n - W));
        j += vector_count * W;
      }
    }
  }

 private:
  MM_INLINE int count_terms(int begin, int end) const { return band[2 * end - 1] - band[2 * begin]; }

  // Computes Columns vectors of c from column j on, in every row from i on.
  template <class V, int Rows, int Columns>
  __attribute__((noinline)) void compute_panel(int i, int j) const {
    const BandedMatmul local = *this;  // which no store can alias
    for (; local.m - i >= Rows; i += Rows) local.template compute_tile<V, Rows, Columns>(i, j);
    if constexpr (Rows > 1)
      if (i < local.m) compute_panel<V, (Rows > 4 ? 4 : Rows / 2), Columns>(i, j);
  }

  template <class V, int Rows, int Columns>
  MM_INLINE void compute_tile(int i, int j) const {
    constexpr int lane_count = sizeof(V) / sizeof(T);
    const int last_offset = Columns > 1 ? std::min((Columns - 1) * lane_count, n - lane_count - j) : 0;
    const auto get_offset = [&](int s) MM_LAMBDA { return s + 1 < Columns ? s * lane_count : last_offset; };
    const int begin = band[2 * (IsLeftBanded ? i : j)];
    const int end = band[2 * (IsLeftBanded ? i + Rows : j + last_offset + lane_count) - 1];
    const T* left = a.data + i * a.stride + begin;
    const T* right = b.data + begin * b.stride + j;
    V sum[Rows][Columns] = {};
    for (int l = begin; l < end; ++l, ++left, right += b.stride) {
      V row[Columns];
      MM_UNROLL for (int s = 0; s < Columns; ++s) row[s] = load_unaligned<V>(right + get_offset(s));
      MM_UNROLL for (int r = 0; r < Rows; ++r)
        MM_UNROLL for (int s = 0; s < Columns; ++s) sum[r][s] += left[r * a.stride] * row[s];
    }
    T* target = c.data + i * c.stride + j;
    MM_UNROLL for (int r = 0; r < Rows; ++r, target += c.stride)
      MM_UNROLL for (int s = 0; s < Columns; ++s) store_unaligned(target + get_offset(s), sum[r][s]);
  }
};
