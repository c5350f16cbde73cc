// Blends μ toward 1 where a mask is set, and scales the rest so that its mean is 1 again; and the adjoint.
// Each is a reduction in two kernels (reduction.h), of which the first also copies the channels of γ.
#pragma once
#include "kernels/monitor.h"

template <class T>
struct ConstraintArguments {
  Extent extent;
  const T* fields;       // (batch, 2D − 2, *grid): μ − 1, then γ
  const T* constraint;   // (batch, 2, *grid): 1 − mask, then the weights of the mean outside the mask
  const T* grad_result;  // like `fields`; null except in the adjoint
  T* result;             // like `fields`; the adjoint writes their gradient here
  T* mean_sums;          // the partial sums of the mean of μ − 1
  T* grad_sums;          // those of the adjoint
  MM_FIELDS(fields, constraint, grad_result, result, mean_sums, grad_sums)
};

template <class Simd, int D, bool Adjoint, bool IsFirst>
struct MuConstraint {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  using Arguments = ConstraintArguments<T>;
  static constexpr int width = Simd::width;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const FieldLayout<Simd, D> layout(args.extent, task);
    const T* const fields = args.fields + layout.offset;
    const T* const freedom = args.constraint + 2 * layout.scalar_offset;
    const T* const weights = freedom + layout.node_count;
    const auto load_free_grad = [&](int node, int count) MM_LAMBDA {
      return Simd::load(freedom + node, count) * Simd::load(args.grad_result + layout.offset + node, count);
    };
    if constexpr (IsFirst) {
      Real mean = Simd::splat(0);
      Real grad_dot_mu = Simd::splat(0);
      visit_packets(args.extent, task, layout.node_count, [&](int node, int count) MM_LAMBDA {
        const Real m = Simd::load(fields + node, count);
        mean += Simd::load(weights + node, count) * m;
        if constexpr (Adjoint) grad_dot_mu += load_free_grad(node, count) * (1 + m);
        layout.copy_gamma(Adjoint ? args.grad_result : args.fields, args.result, node, count);
      });
      store_partial_sums<Simd>(args.mean_sums, args.extent, task, mean);
      if constexpr (Adjoint) store_partial_sums<Simd>(args.grad_sums, args.extent, task, grad_dot_mu);
    } else {
      const T mean = add_partial_sums<Simd>(args.mean_sums, args.extent, task);
      const T scale = 1 / (1 + mean);
      const T grad_mean = Adjoint ? -scale * add_partial_sums<Simd>(args.grad_sums, args.extent, task) : 0;
      visit_packets(args.extent, task, layout.node_count, [&](int node, int count) MM_LAMBDA {
        const Real x = Adjoint ? load_free_grad(node, count) + grad_mean * Simd::load(weights + node, count)
                               : Simd::load(freedom + node, count) * (Simd::load(fields + node, count) - mean);
        Simd::store(args.result + layout.offset + node, scale * x, count);
      });
    }
  }
};
