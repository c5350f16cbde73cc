// A sum over one item in two kernels, without atomics, so that it is reproducible on both devices.
// An element owns every element_count-th value. The first kernel stores each element's partial sum, and each task of
// the second adds up all of its item's.
#pragma once
#include "kernels/task.h"

// Calls visit(index, remaining_count) for each packet that `task` owns among `value_count` values.
template <class T, class Visit>
MM_INLINE void visit_packets(const Extent& extent, const Task<T>& task, int value_count, Visit visit) {
  const int lane_count = extent.element_count - task.first_element;
  MM_ROLLED for (int i = task.first_element; i < value_count; i += extent.element_count)
    visit(i, lane_count < value_count - i ? lane_count : value_count - i);
}

// `partial_sums` is (batch, element_count).
template <class Simd, class T>
MM_INLINE void store_partial_sums(T* partial_sums, const Extent& extent, const Task<T>& task, typename Simd::Real x) {
  Simd::store(partial_sums + task.item * extent.element_count + task.first_element, x,
              extent.element_count - task.first_element);
}

template <class Simd, class T>
MM_INLINE typename Simd::Real load_partial_sums(const T* partial_sums, const Extent& extent, const Task<T>& task) {
  return Simd::load(partial_sums + task.item * extent.element_count + task.first_element,
                    extent.element_count - task.first_element);
}

template <class Simd, class T>
MM_INLINE T add_partial_sums(const T* partial_sums, const Extent& extent, const Task<T>& task) {
  const int count = extent.element_count;
  typename Simd::Real sum = Simd::splat(0);
  for (int i = 0; i < count; i += Simd::width) sum += Simd::load(partial_sums + task.item * count + i, count - i);
  return Simd::add_lanes(sum);
}
