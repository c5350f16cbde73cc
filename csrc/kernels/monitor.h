// The monitor function μ = (1 + m) / mean(1 + m), where 1 + m is a sigmoid of raw μ onto its bounds, and its adjoint.
// Each is a reduction in two kernels (reduction.h), of which the first also copies the channels of γ.
#pragma once
#include "kernels/interpolation.h"
#include "kernels/reduction.h"

template <class T>
struct MonitorArguments {
  Extent extent;
  const T* raw;     // (batch, 2D − 2, *grid): raw μ, then γ
  const T* bounds;  // (batch, 2)
  T* fields;        // like `raw`: m between the kernels and then μ − 1, and γ
  T* derivative;    // (batch, *grid): dm/d(raw μ) / mean(1 + m)
  T* partial_sums;
  MM_FIELDS(raw, bounds, fields, derivative, partial_sums)
};

template <class T>
struct MonitorAdjointArguments {
  Extent extent;
  const T* grad_fields;
  const T* fields;
  const T* derivative;
  T* grad_raw;
  T* partial_sums;
  MM_FIELDS(grad_fields, fields, derivative, grad_raw, partial_sums)
};

// The layout of one item's fields.
template <class Simd, int D>
struct FieldLayout {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  static constexpr int channel_count = 2 * D - 2;
  const Grid<Simd, D> grid;
  const int node_count;
  const long long scalar_offset;  // of the item in a buffer of one channel
  const long long offset;         // in a buffer of all channels

  MM_INLINE FieldLayout(const Extent& extent, const Task<T>& task)
      : grid(extent, 1),
        node_count(grid.scalar_count),
        scalar_offset(task.item * node_count),
        offset(channel_count * scalar_offset) {}

  MM_INLINE void copy_gamma(const T* source, T* target, int node, int remaining_count) const {
    MM_UNROLL for (int c = 1; c < channel_count; ++c) {
      const long long index = offset + c * (long long)node_count + node;
      Simd::store(target + index, Simd::load(source + index, remaining_count), remaining_count);
    }
  }

  // The weights of the mean by the trapezoid rule.
  MM_INLINE Real compute_mean_weights(int node) const {
    Real x[D];
    grid.get_coordinates(node, x);
    T cell_count = 1;
    MM_UNROLL for (int k = 0; k < D; ++k) cell_count *= grid.shape[k] - 1;
    Real weight = Simd::splat(1 / cell_count);
    MM_UNROLL for (int k = 0; k < D; ++k)
      weight = (x[k] > Simd::splat(0)) & (x[k] < Simd::splat(grid.shape[k] - 1)) ? weight : T(0.5) * weight;
    return weight;
  }
};

template <class Simd, int D, bool IsFirst>
struct Monitor {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  using Arguments = MonitorArguments<T>;
  static constexpr int width = Simd::width;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const FieldLayout<Simd, D> layout(args.extent, task);
    const T below = 1 - args.bounds[2 * task.item];
    const T above = args.bounds[2 * task.item + 1] - 1;
    T* const fields = args.fields + layout.offset;
    if constexpr (IsFirst) {
      const Real limit = Simd::splat(40);  // the sigmoid is saturated there, also in double precision
      Real sum = Simd::splat(0);
      visit_packets(args.extent, task, layout.node_count, [&](int node, int count) MM_LAMBDA {
        const Real raw = Simd::load(args.raw + layout.offset + node, count);
        const Real e = Simd::exponential(raw > limit ? limit : raw < -limit ? -limit : raw);
        const Real m = below * above * (e - 1) / (above + below * e);  // exactly 0 for 0, and so for absent lanes
        Simd::store(fields + node, m, count);
        sum += layout.compute_mean_weights(node) * m;
        layout.copy_gamma(args.raw, args.fields, node, count);
      });
      store_partial_sums<Simd>(args.partial_sums, args.extent, task, sum);
    } else {
      const T mean = add_partial_sums<Simd>(args.partial_sums, args.extent, task);
      const T scale = 1 / (1 + mean);
      visit_packets(args.extent, task, layout.node_count, [&](int node, int count) MM_LAMBDA {
        const Real m = Simd::load(fields + node, count);
        Simd::store(fields + node, scale * (m - mean), count);
        Simd::store(args.derivative + layout.scalar_offset + node, scale / (below + above) * (below + m) * (above - m),
                    count);
      });
    }
  }
};

template <class Simd, int D, bool IsFirst>
struct MonitorAdjoint {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  using Arguments = MonitorAdjointArguments<T>;
  static constexpr int width = Simd::width;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const FieldLayout<Simd, D> layout(args.extent, task);
    const T* const grad_mu = args.grad_fields + layout.offset;
    if constexpr (IsFirst) {
      Real sum = Simd::splat(0);
      visit_packets(args.extent, task, layout.node_count, [&](int node, int count) MM_LAMBDA {
        sum += Simd::load(grad_mu + node, count) * (1 + Simd::load(args.fields + layout.offset + node, count));
        layout.copy_gamma(args.grad_fields, args.grad_raw, node, count);
      });
      store_partial_sums<Simd>(args.partial_sums, args.extent, task, sum);
    } else {
      const T grad_dot_mu = add_partial_sums<Simd>(args.partial_sums, args.extent, task);
      visit_packets(args.extent, task, layout.node_count, [&](int node, int count) MM_LAMBDA {
        const Real grad = Simd::load(grad_mu + node, count) - grad_dot_mu * layout.compute_mean_weights(node);
        const Real derivative = Simd::load(args.derivative + layout.scalar_offset + node, count);
        Simd::store(args.grad_raw + layout.offset + node, grad * derivative, count);
      });
    }
  }
};
