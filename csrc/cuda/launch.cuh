// The one place that launches a kernel.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/backend.h"

namespace dyrelu::cuda {

constexpr int kWarp = 32;

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, const Arguments&... arguments) {
#ifdef __CUDACC__
  kernel<<<grid, block, 0, static_cast<cudaStream_t>(current_stream())>>>(arguments...);
  const cudaError_t error = cudaGetLastError();
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("a kernel launch failed: ") + cudaGetErrorString(error));
  }
#else  // compiled for the tests' emulator
  emulator::launch(grid, block, [&] { kernel(arguments...); });
#endif
}

inline unsigned grid_extent(int64_t count) {
  if (count > INT32_MAX) throw std::length_error("one sample has too many rows for a CUDA grid");
  return unsigned(count);
}

// Two full loads of resident threads.
inline int64_t threads_to_fill_device() { return int64_t(multiprocessors()) * 4096; }

// How many of a sum's `steps` a thread takes, if `threads` would run unsplit. Splitting costs a
// launch, so a short sum stays whole; a long one is split as far as filling the device takes.
inline int64_t run_of_sum(int64_t steps, int64_t threads, int64_t shortest) {
  if (steps <= 4 * shortest) return steps;
  const int64_t filling = ceil_div(steps, ceil_div(threads_to_fill_device(), threads));
  return even_run(steps, std::clamp<int64_t>(filling, shortest, 256));
}

// Launches a sweep's kernel with blockIdx.y as the sample.
template <class Plan>
Unsummed launch_sweep(void (*kernel)(Sweep, Plan), unsigned blocks, dim3 block, Sweep s,
                      const Plan& plan, int sums, Parts parts, Workspace& workspace) {
  // Within the limit on y; a multiple of 8 keeps packs aligned.
  constexpr int64_t kMaxSamples = 65528;
  const Unsummed unsummed = split_sums(s, sums, parts, workspace);
  for (int64_t first = 0; first < s.shape.samples; first += kMaxSamples) {
    const int64_t count = std::min(kMaxSamples, s.shape.samples - first);
    launch(kernel, dim3(blocks, unsigned(count)), block,
           slice_samples(s, first, count, sums * parts.of_sums, parts.of_position_sums), plan);
  }
  return unsummed;
}

}  // namespace dyrelu::cuda
