// The elementwise steps of an iteration. A pass is a channel, and a task owns one packet of its nodes.
#pragma once
#include "kernels/task.h"

template <class T>
struct ElementwiseArguments {
  Extent extent;
  const T* x;        // (batch, passes, *grid)
  const T* operand;  // like `x` in a product, and (batch, *grid) in a sum
  T* result;         // like `x`
  MM_FIELDS(x, operand, result)
};

// Multiplies `x` by `operand`, or without IsProduct adds `operand` to its first channel.
template <class Simd, bool IsProduct>
struct Elementwise {
  using T = typename Simd::T;
  using Arguments = ElementwiseArguments<T>;
  static constexpr int width = Simd::width;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const long long node_count = args.extent.element_count;
    const long long index = (task.item * args.extent.pass_count + task.pass) * node_count + task.first_element;
    const int remaining_count = args.extent.element_count - task.first_element;
    auto x = Simd::load(args.x + index, remaining_count);
    if constexpr (IsProduct) {
      x *= Simd::load(args.operand + index, remaining_count);
    } else if (task.pass == 0) {
      x += Simd::load(args.operand + task.item * node_count + task.first_element, remaining_count);
    }
    Simd::store(args.result + index, x, remaining_count);
  }
};
