// The CPU's entry points. The partition of the work is fixed for each thread count, so results are reproducible.
// Each returns false if it ran out of memory.
#include <algorithm>
#include <cstddef>
#include <memory>
#include <new>
#ifdef __linux__
#include <sys/mman.h>
#endif
#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __SSE2__
#include <xmmintrin.h>
#endif

#include "cpu/layout.h"
#include "cpu/separable.h"
#include "cpu/simd.h"
#include "kernels/registry.h"

#define MM_EXPORT extern "C" __attribute__((visibility("default")))

namespace {

// Denormal numbers are slow on x86. The caller's setting is restored at the end of the scope.
struct FlushDenormals {
#ifdef __SSE2__
  const unsigned saved_flags = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved_flags | 0x8040); }  // flush-to-zero and denormals-are-zero
  ~FlushDenormals() { _mm_setcsr(saved_flags); }
#endif
};

// The first write to each page of a large allocation is a page fault, which can cost as much as a product. This is a
// hint, so an operating system that rejects it changes only the speed.
template <class T>
void request_huge_pages([[maybe_unused]] const T* data, [[maybe_unused]] long long count) {
#ifdef MADV_HUGEPAGE
  constexpr size_t page_bytes = 2 << 20;
  const size_t begin = (reinterpret_cast<size_t>(data) + page_bytes - 1) / page_bytes * page_bytes;
  const size_t end = reinterpret_cast<size_t>(data + count) / page_bytes * page_bytes;
  if (end >= begin + 4 * page_bytes) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// On a busy machine each barrier can cost a whole time slice, so small grids use one thread.
int choose_thread_count(int max_thread_count, long long nanoseconds) {
  return int(std::clamp<long long>(nanoseconds / 100000, 1, max_thread_count));
}

// Calls run(thread_index) on each thread. One thread gets no parallel region, in which every barrier is a system
// call, unless the caller is in one already: the loops of `run` would bind to that region.
template <class Run>
void run_on_threads([[maybe_unused]] int thread_count, Run run) {
  const auto run_without_denormals = [&](int thread_index) __attribute__((noinline)) {
    [[maybe_unused]] const FlushDenormals flush;
    run(thread_index);
  };
#ifdef _OPENMP
  if (thread_count > 1 || omp_in_parallel()) {
#pragma omp parallel num_threads(thread_count)
    run_without_denormals(omp_get_thread_num());
    return;
  }
#endif
  run_without_denormals(0);
}

// Overload this for a kernel that takes much longer than 2 ns per element.
template <class Arguments>
long long estimate_element_nanoseconds(const Arguments&) { return 2; }
template <class T>
long long estimate_element_nanoseconds(const FlowArguments<T>& arguments) { return 12LL * arguments.step_count; }
template <class T>
long long estimate_element_nanoseconds(const ConvolutionArguments<T>& arguments) {
  return (arguments.coarse_channel_count + arguments.channel_count) * (arguments.out_channel_count + 16LL);
}
// An element of a reduction has about a quarter as many values as there are elements.
template <class T>
long long estimate_element_nanoseconds(const MonitorArguments<T>& arguments) {
  return arguments.extent.element_count / 4;
}
template <class T>
long long estimate_element_nanoseconds(const MonitorAdjointArguments<T>& arguments) {
  return arguments.extent.element_count / 4;
}

// Each partition is a range of tasks. One that starts within an item adds into a private accumulator for that
// item, so no two threads write to one address.
template <class Kernel, class T = typename Kernel::T>
bool launch_kernel(const typename Kernel::Arguments& arguments, int thread_count) {
  static_assert(offsetof(typename Kernel::Arguments, extent) == 0, "`extent` must be the first field");
  const Extent& extent = arguments.extent;
  const long long stride = extent.accumulator_stride;
  const long long tasks_per_pass = (extent.element_count + Kernel::width - 1) / Kernel::width;
  const long long tasks_per_item = tasks_per_pass * extent.pass_count;
  const long long total_element_count = extent.batch_size * extent.pass_count * extent.element_count;
  const int partition_count =
      choose_thread_count(thread_count, total_element_count * estimate_element_nanoseconds(arguments));
  const auto get_first_task = [&](int partition) {
    return extent.batch_size * tasks_per_item * partition / partition_count;
  };

  T* const accumulator = static_cast<T*>(extent.accumulator);
  const bool needs_scratch = accumulator && extent.batch_size % partition_count;
  const std::unique_ptr<T[]> scratch(needs_scratch ? new (std::nothrow) T[(partition_count - 1) * stride] : nullptr);
  if (needs_scratch && !scratch) return false;
  const auto get_private_accumulator = [&](int partition) {
    const bool starts_within_item = get_first_task(partition) % tasks_per_item;
    return needs_scratch && starts_within_item ? scratch.get() + (partition - 1) * stride : nullptr;
  };

  run_on_threads(partition_count > 1 ? thread_count : 1, [&](int) {
#pragma omp for schedule(static)
    for (int partition = 0; partition < partition_count; ++partition) {
      auto local_arguments = arguments;  // which no store can alias
      T* private_accumulator = get_private_accumulator(partition);
      if (private_accumulator) std::fill(private_accumulator, private_accumulator + stride, T(0));
      const long long end = get_first_task(partition + 1);
      // Each iteration runs the partition's tasks within one pass.
      for (long long index = get_first_task(partition); index < end;) {
        const long long item = index / tasks_per_item;
        const long long task_count = std::min(end - index, tasks_per_pass - index % tasks_per_pass);
        if (index % tasks_per_item == 0) private_accumulator = nullptr;
        local_arguments.extent.select_item(item);
        Task<T> task{item, int(index % tasks_per_item / tasks_per_pass), int(index % tasks_per_pass) * Kernel::width,
                     private_accumulator || !accumulator ? private_accumulator : accumulator + item * stride};
        for (int i = 0; i < task_count; ++i, task.first_element += Kernel::width) Kernel::run(local_arguments, task);
        index += task_count;
      }
    }
    for (int partition = 1; partition < partition_count; ++partition) {
      if (const T* private_accumulator = get_private_accumulator(partition)) {
        T* total = accumulator + get_first_task(partition) / tasks_per_item * stride;
#pragma omp for schedule(static) nowait
        for (long long i = 0; i < stride; ++i) total[i] += private_accumulator[i];
#pragma omp barrier
      }
    }
  });
  return true;
}

template <class T>
bool multiply_separable(SeparableProduct<T> product, const T* x, T* out, long long plane_count, int thread_count) {
  constexpr long long cached_scalars = 16384;  // per thread and scratch buffer
  constexpr int alignment = 64;                // bytes
  int* shape = product.source_shape;
  if (!product.changes_axis(0) && product.group_count == 1 && !product.source_count) {
    plane_count *= shape[0];  // each slice is a plane of its own, which is more likely to stay in cache
    shape[0] = product.target_shape[0] = 1;
  }
  long long max_plane_size = 1;
  for (int k = 0; k < 3; ++k) max_plane_size *= std::max(shape[k], product.target_shape[k]);
  const long long nanoseconds = plane_count * max_plane_size * (shape[0] + shape[1] + shape[2]) / 128;
  const int partition_count = choose_thread_count(thread_count, nanoseconds);
  const long long chunk_size = std::min(plane_count, partition_count * std::max(cached_scalars / max_plane_size, 1LL));
  const long long block_size = count_block_scalars(product);
  const long long blocks_size = block_size * (partition_count > 1 ? thread_count : 1);
  const long long scratch_size = blocks_size + 2 * chunk_size * max_plane_size + alignment;
  const std::unique_ptr<T[]> scratch(new (std::nothrow) T[scratch_size]);
  if (!scratch) return false;
  request_huge_pages(scratch.get(), scratch_size);
  request_huge_pages(out, plane_count * count_nodes(product.target_shape));
  T* blocks = scratch.get() + (-reinterpret_cast<size_t>(scratch.get()) % alignment) / sizeof(T);
  run_on_threads(partition_count > 1 ? thread_count : 1, [&](int thread_index) {
    for (long long first_plane = 0; first_plane < plane_count; first_plane += chunk_size)
      multiply_planes(product, x, out, first_plane, int(std::min(chunk_size, plane_count - first_plane)),
                      blocks + blocks_size, max_plane_size, blocks + thread_index * block_size);
  });
  return true;
}

}  // namespace

#define MM_LAYOUT(symbol, ...) \
  MM_EXPORT void symbol##_layout(char* text, size_t capacity) { describe_layout<__VA_ARGS__>(text, capacity); }
MM_LAYOUT(extent, Extent)

#define MM_ENTRY(symbol, ...)                                                       \
  MM_LAYOUT(symbol, __VA_ARGS__::Arguments)                                         \
  MM_EXPORT int symbol(const __VA_ARGS__::Arguments* arguments, int thread_count) { \
    return launch_kernel<__VA_ARGS__>(*arguments, thread_count);                    \
  }
MM_KERNELS(MM_ENTRY)

#define MM_MULTIPLY(T)                                                                                      \
  MM_LAYOUT(matrix_##T, Matrix<T>)                                                                          \
  MM_LAYOUT(fast_transform_##T, FastTransform<T>)                                                           \
  MM_LAYOUT(multiply_##T, SeparableProduct<T>)                                                              \
  MM_EXPORT int multiply_##T(const SeparableProduct<T>* product, const T* x, T* out, long long plane_count, \
                             int thread_count) {                                                            \
    return multiply_separable(*product, x, out, plane_count, thread_count);                                 \
  }
MM_MULTIPLY(float)
MM_MULTIPLY(double)
