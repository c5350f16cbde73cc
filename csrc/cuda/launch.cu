// CUDA's entry points. mmkernels/backends/nvrtc.py defines MM_BLOCK_SIZE, MM_PROGRAM_BLOCK_SIZE and MM_STEP_BYTES, and
// appends the one entry point to compile.

// That module also appends static assertions of the arguments' layout, so no list of fields is needed here.
#define MM_FIELDS(...)

#include "cuda/simd.h"
#include "kernels/registry.h"

namespace kernels {
#define MM_ALIAS(symbol, ...) using symbol = __VA_ARGS__;
MM_KERNELS(MM_ALIAS)
}  // namespace kernels

template <class Kernel, class T = typename Kernel::T>
MM_INLINE void run_task(const typename Kernel::Arguments& arguments, long long item, int pass, int element) {
  const Extent& extent = arguments.extent;
  T* const accumulator =
      extent.accumulator ? static_cast<T*>(extent.accumulator) + item * extent.accumulator_stride : nullptr;
  Kernel::run(arguments, Task<T>{item, pass, element, accumulator});
}

// A thread owns one element, and a block lies within one pass of one item. Blocks beyond the batch do nothing.
// Counting blocks rather than threads reaches past 2³¹ elements without a 64-bit division.
template <class Kernel>
MM_INLINE void run_thread(typename Kernel::Arguments arguments) {
  Extent& extent = arguments.extent;
  const unsigned blocks_per_pass = (extent.element_count + MM_BLOCK_SIZE - 1u) / MM_BLOCK_SIZE;
  const unsigned pass_index = blockIdx.x / blocks_per_pass;  // into batch × passes
  const int element = blockIdx.x % blocks_per_pass * MM_BLOCK_SIZE + threadIdx.x;
  const long long item = pass_index / extent.pass_count;
  if (element >= extent.element_count || item >= extent.batch_size) return;
  extent.select_item(item);
  run_task<Kernel>(arguments, item, pass_index % extent.pass_count, element);
}

#define MM_ENTRY(symbol)                                                                                           \
  extern "C" __global__ void __launch_bounds__(MM_BLOCK_SIZE) symbol(const kernels::symbol::Arguments arguments) { \
    run_thread<kernels::symbol>(arguments);                                                                        \
  }

// A program is a table of steps in device memory, which mmkernels/backends/cuda_program.py packs.
struct Step {
  long long kernel_index;
  long long words[MM_STEP_BYTES / 8 - 1];

  template <class Kernel>
  MM_INLINE const typename Kernel::Arguments& get_arguments() const {
    static_assert(sizeof(typename Kernel::Arguments) <= sizeof words, "the arguments must fit a step");
    return *reinterpret_cast<const typename Kernel::Arguments*>(words);
  }
};

// Runs one step. A CUDA graph of such launches holds no address but the table's, so it serves any tensors.
#define MM_STEP_ENTRY(symbol)                                                                   \
  extern "C" __global__ void __launch_bounds__(MM_BLOCK_SIZE) symbol##_step(const Step* step) { \
    run_thread<kernels::symbol>(step->get_arguments<kernels::symbol>());                        \
  }

// Runs the kernel `index` of the list for the block's item.
template <class Kernel, class... Others>
MM_INLINE void run_step_in_block(const Step& step, long long index) {
  if (index == 0) {
    auto arguments = step.get_arguments<Kernel>();
    arguments.extent.select_item(blockIdx.x);
    const unsigned element_count = arguments.extent.element_count;
    MM_ROLLED for (unsigned i = threadIdx.x; i < arguments.extent.pass_count * element_count; i += blockDim.x)
      run_task<Kernel>(arguments, blockIdx.x, i / element_count, i % element_count);
  } else if constexpr (sizeof...(Others) > 0) {
    run_step_in_block<Others...>(step, index - 1);
  }
}

// Runs a whole program of the listed kernels. A block owns one item, so only its own threads wait between steps.
#define MM_PROGRAM_ENTRY(...)                                                                                         \
  extern "C" __global__ void __launch_bounds__(MM_PROGRAM_BLOCK_SIZE) program(const Step* steps, long long count) { \
    MM_ROLLED for (const Step* step = steps; step < steps + count; ++step) {                                          \
      run_step_in_block<__VA_ARGS__>(*step, step->kernel_index);                                                      \
      __syncthreads();                                                                                                \
    }                                                                                                                 \
  }
