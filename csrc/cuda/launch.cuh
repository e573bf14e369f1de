// The one place that launches a kernel, and how large a sweep's grid is.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/library.h"
#include "cuda/tuning.h"

namespace dyrelu::cuda {

constexpr int kWarp = 32;

template <class... Parameters, class... Arguments>
void launch([[maybe_unused]] Stream stream, void (*kernel)(Parameters...), dim3 grid, dim3 block,
            const Arguments&... arguments) {
#ifdef __CUDACC__
  kernel<<<grid, block, 0, static_cast<cudaStream_t>(stream.handle)>>>(arguments...);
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

inline int64_t threads_to_fill(Stream stream) {
  return stream.multiprocessors * kFillThreadsPerMultiprocessor;
}

// How many of a sum's `steps` a thread takes, if `threads` would run unsplit. A long sum is split
// as far as filling the device takes, into parts of at least `shortest` steps.
inline int64_t steps_per_part(Stream stream, int64_t steps, int64_t threads, int64_t shortest) {
  if (steps <= kMaxUnsplitParts * shortest) return steps;
  const int64_t filling = ceil_div(steps, ceil_div(threads_to_fill(stream), threads));
  return even_chunk(steps, std::clamp(filling, shortest, kMaxSumSteps));
}

// How a sweep is spread over a grid. `plan` is what its kernel needs to find each thread's share.
template <class Plan>
struct Grid {
  Plan plan;
  unsigned blocks_per_sample;
  dim3 block;
  Parts parts;
};

// Launches a sweep's kernel with blockIdx.y as the sample. Its sums are already split into parts.
template <class Plan>
void launch_sweep(Stream stream, void (*kernel)(Sweep, Plan), const Grid<Plan>& grid,
                  const Sweep& s, int sums_per_channel) {
  // Within the limit on y; a multiple of 8 keeps packs aligned.
  constexpr int64_t kMaxSamples = 65528;
  for (int64_t first = 0; first < s.shape.samples; first += kMaxSamples) {
    Sweep some = s;
    some.narrow({first, std::min(kMaxSamples, s.shape.samples - first)},
                sums_per_channel * grid.parts.of_sums, grid.parts.of_position_sums);
    launch(stream, kernel, dim3(grid.blocks_per_sample, unsigned(some.shape.samples)), grid.block,
           some, grid.plan);
  }
}

}  // namespace dyrelu::cuda
