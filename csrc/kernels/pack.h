// Copies V and μ between separate channels and the flow's texels. A task owns one packet of nodes.
#pragma once
#include "kernels/task.h"

template <class T>
struct TexelArguments {
  Extent extent;
  T* v;            // (batch, D, *grid)
  T* mu;           // (batch, 1, *grid), or the fields (batch, 2D − 2, *grid): μ − 1, then γ
  T* texels;       // (batch, *grid, 4): V, then μ
  T* zero_texels;  // like `texels`, or null: packing fills it with zeros
  int is_fields;   // which form `mu` has
  MM_FIELDS(v, mu, texels, zero_texels, is_fields)
};

template <class Simd, int D, bool ToTexels>
struct TexelCopy {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  using Arguments = TexelArguments<T>;
  static constexpr int width = Simd::width;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const long long node_count = args.extent.element_count;
    const long long first_node = task.item * node_count + task.first_element;
    const int remaining_count = args.extent.element_count - task.first_element;
    const auto get_channel = [&](int k) MM_LAMBDA {
      const long long channel = k < D ? task.item * D + k : task.item * (args.is_fields ? 2 * D - 2 : 1);
      return (k < D ? args.v : args.mu) + channel * node_count + task.first_element;
    };
    Real x[4] = {};
    if constexpr (ToTexels) {
      if (args.zero_texels) Simd::store_texels(args.zero_texels + 4 * first_node, x, remaining_count);
      MM_UNROLL for (int k = 0; k <= D; ++k) x[k] = Simd::load(get_channel(k), remaining_count);
      if (args.is_fields) x[D] += 1;
      Simd::transpose(x);
      Simd::store_texels(args.texels + 4 * first_node, x, remaining_count);
    } else {
      // Lanes past the end of the grid read the first texel again.
      const Real node = Simd::iota() < Simd::splat(remaining_count) ? Simd::iota() : Simd::splat(0);
      const auto offset = Simd::truncate(node) * 4;
      MM_UNROLL for (int q = 0; q < 4; ++q) x[q] = Simd::load_quarter(args.texels + 4 * first_node, offset, q);
      Simd::transpose(x);
      MM_UNROLL for (int k = 0; k <= D; ++k) Simd::store(get_channel(k), x[k], remaining_count);
    }
  }
};
