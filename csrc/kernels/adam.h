// A step of Adam with Nesterov's momentum, in place: one kernel for the moments, and one for the parameters.
// An item's second moment is either shared, as a reduction in those two kernels (reduction.h), or has one element for
// each parameter. The grid is that of the parameters.
#pragma once
#include "kernels/reduction.h"

template <class T>
struct AdamArguments {
  Extent extent;
  T* parameters;             // (batch, *grid)
  const T* grad;             // likewise
  T* first_moment;           // likewise
  T* second_moment;          // (batch, element_count)
  const T* hyperparameters;  // (batch, 4): the learning rate, β₁, β₂ and ε
  int is_shared;
  MM_FIELDS(parameters, grad, first_moment, second_moment, hyperparameters, is_shared)
};

template <class Simd, bool IsFirst>
struct Adam {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  using Arguments = AdamArguments<T>;
  static constexpr int width = Simd::width;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const int parameter_count = args.extent.grid_shape[0] * args.extent.grid_shape[1];
    const long long offset = task.item * parameter_count;
    const T* const hyperparameters = args.hyperparameters + 4 * task.item;
    const T beta1 = hyperparameters[1];
    const Real second_moment = load_partial_sums<Simd>(args.second_moment, args.extent, task);
    if constexpr (IsFirst) {
      Real sum = Simd::splat(0);
      visit_packets(args.extent, task, parameter_count, [&](int i, int count) MM_LAMBDA {
        const Real grad = Simd::load(args.grad + offset + i, count);
        T* const first_moment = args.first_moment + offset + i;
        Simd::store(first_moment, grad + beta1 * (Simd::load(first_moment, count) - grad), count);
        sum += grad * grad;
      });
      const T beta2 = hyperparameters[2];
      store_partial_sums<Simd>(args.second_moment, args.extent, task, beta2 * second_moment + (1 - beta2) * sum);
    } else {
      const Real variance =
          args.is_shared ? Simd::splat(add_partial_sums<Simd>(args.second_moment, args.extent, task)) : second_moment;
      const Real step_size = hyperparameters[0] / Simd::square_root(variance + hyperparameters[3]);
      visit_packets(args.extent, task, parameter_count, [&](int i, int count) MM_LAMBDA {
        const Real grad = Simd::load(args.grad + offset + i, count);
        const Real direction = grad + beta1 * (Simd::load(args.first_moment + offset + i, count) - grad);
        T* const parameters = args.parameters + offset + i;
        Simd::store(parameters, Simd::load(parameters, count) - step_size * direction, count);
      });
    }
  }
};
