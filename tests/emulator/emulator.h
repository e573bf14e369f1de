// What a .cu file needs in order to compile as plain C++ and run on the CPU.
#pragma once

// AddressSanitizer guards plain statics. Otherwise shared memory is its library's thread-local
// block, which the scheduler fills with NaN at each launch.
#ifdef __SANITIZE_ADDRESS__
#define __shared__ static
#else
#define __shared__ static thread_local
#endif
#define __launch_bounds__(...)

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <functional>

// The kernel libraries link to the emulator's module for these.
#pragma GCC visibility push(default)

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace emulator {

struct Launch {
  dim3 grid, block;
};

extern bool reversed;  // the order in which blocks, warps and lanes run
extern std::function<void(Launch)> on_launch;

// `anchor` lies in the thread-local block that holds the kernel's shared memory.
void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel, void* anchor);
void synchronise_block(int line);
uint64_t shuffle_xor(unsigned mask, uint64_t value, int distance, int line);

#pragma GCC visibility pop

static inline void launch(dim3 grid, dim3 block, const std::function<void()>& kernel) {
  static thread_local char anchor;
  run_grid(grid, block, kernel, &anchor);
}

}  // namespace emulator

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

inline void __syncthreads(int line = __builtin_LINE()) { emulator::synchronise_block(line); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulator::shuffle_xor(mask, bits, distance, line);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}
