// Runs the entry points of cuda/launch.cu on the host under the sanitizers: one thread after another, except that a
// program's block has real threads and barriers. Without arguments it lists the kernels. With an entry point, a grid
// size and a block size, it reads a launch from standard input and writes the buffers back.
#include <pthread.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <thread>
#include <typeinfo>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

using std::exp;
using std::sqrt;

struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) double2 {
  double x, y;
};
struct Index {
  unsigned x;
} blockIdx, blockDim;
thread_local Index threadIdx;

pthread_barrier_t block_barrier;
void __syncthreads() { pthread_barrier_wait(&block_barrier); }

template <class T>
T __ldg(const T* address) {
  return *address;
}
long long atomic_count = 0;
std::mutex atomic_mutex;
template <class T>
void atomicAdd(T* address, T x) {
  const std::lock_guard lock(atomic_mutex);
  *address += x;
  ++atomic_count;
}
void atomicAdd(float4* address, float4 x) {
  const std::lock_guard lock(atomic_mutex);
  *address = {address->x + x.x, address->y + x.y, address->z + x.z, address->w + x.w};
  ++atomic_count;
}

#include "library.cu"

namespace entries {
#define MM_DEFINE(symbol, ...) MM_ENTRY(symbol) MM_STEP_ENTRY(symbol)
MM_KERNELS(MM_DEFINE)
#define MM_LIST(symbol, ...) kernels::symbol,
MM_PROGRAM_ENTRY(MM_KERNELS(MM_LIST) kernels::warp_float_2d)  // the last one only follows the list's final comma
}  // namespace entries

template <class T>
bool read_input(T* target, size_t count = 1) {
  return std::fread(target, sizeof(T), count, stdin) == count;
}

// The input is the number of buffers, then the size and bytes of each, then where each pointer is and where it points,
// as two pairs of a buffer and an offset. Each buffer is an allocation of its exact size, and the first holds the
// entry point's parameters.
std::vector<std::vector<char>> read_buffers() {
  size_t count, size, pointer[4];
  if (!read_input(&count)) std::abort();
  std::vector<std::vector<char>> buffers(count);
  for (auto& buffer : buffers) {
    if (!read_input(&size)) std::abort();
    buffer.resize(size);
    if (!read_input(buffer.data(), size)) std::abort();
  }
  while (read_input(pointer, 4)) {
    const char* address = &buffers[pointer[2]][pointer[3]];
    std::memcpy(&buffers[pointer[0]][pointer[1]], &address, sizeof address);
  }
  return buffers;
}

template <class Parameter>
void emulate_kernel(void (*entry)(Parameter), const std::vector<char>& bytes, unsigned block_count) {
  Parameter parameter;
  if (bytes.size() != sizeof parameter || blockDim.x > MM_BLOCK_SIZE) std::abort();
  std::memcpy(&parameter, bytes.data(), sizeof parameter);
  for (blockIdx.x = block_count; blockIdx.x--;)
    for (threadIdx.x = blockDim.x; threadIdx.x--;) entry(parameter);
}

void emulate_program(const std::vector<char>& bytes, unsigned block_count) {
  struct {
    const Step* steps;
    long long count;
  } parameters;
  if (bytes.size() != sizeof parameters || blockDim.x > MM_PROGRAM_BLOCK_SIZE) std::abort();
  std::memcpy(&parameters, bytes.data(), sizeof parameters);
  blockDim.x = 3;  // a program works with any number of threads
  pthread_barrier_init(&block_barrier, nullptr, blockDim.x);
  for (blockIdx.x = block_count; blockIdx.x--;) {
    std::vector<std::thread> threads;
    for (unsigned index = 0; index < blockDim.x; ++index) {
      threads.emplace_back([&, index] {
        threadIdx.x = index;
        entries::program(parameters.steps, parameters.count);
      });
    }
    for (auto& thread : threads) thread.join();
  }
}

int main(int argc, char** argv) {
  if (argc == 1) {
#define MM_PRINT(symbol, ...) std::printf("%s %s\n", #symbol, typeid(kernels::symbol::Arguments).name());
    MM_KERNELS(MM_PRINT)
    return 0;
  }
  const std::string name = argv[1];
  const unsigned block_count = std::stoul(argv[2]);
  blockDim.x = std::stoul(argv[3]);
  if (!block_count) std::abort();
  const auto buffers = read_buffers();
#define MM_DISPATCH(symbol, ...)                                               \
  if (name == #symbol) emulate_kernel(entries::symbol, buffers[0], block_count); \
  if (name == #symbol "_step") emulate_kernel(entries::symbol##_step, buffers[0], block_count);
  MM_KERNELS(MM_DISPATCH)
  if (name == "program") emulate_program(buffers[0], block_count);
  for (const auto& buffer : buffers) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
  std::fwrite(&atomic_count, sizeof atomic_count, 1, stdout);
}
