// Sums across threads, in a fixed order.
#pragma once

#include "cuda/launch.cuh"

namespace dyrelu::cuda {

constexpr int round_up_to_power_of_2(int64_t value, int limit) {
  int power = 1;
  while (power < value && power < limit) power *= 2;
  return power;
}

// The value of the lane whose number differs by `distance`. The whole warp must call it.
template <class W>
__device__ __forceinline__ W swap_lanes(W value, int distance) {
  return __shfl_xor_sync(0xffffffffu, value, distance);
}

// Gives each aligned run of `lanes` threads, a power of 2, its totals. The whole warp must call it.
template <int kCount, class W, class Combine>
__device__ __forceinline__ void combine_over_lanes(W* values, int lanes, Combine combine) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    DYRELU_UNROLL
    for (int i = 0; i < kCount; ++i)
      values[i] = combine(values[i], swap_lanes(values[i], distance));
  }
}

template <int kCount, class W>
__device__ __forceinline__ void sum_over_lanes(W* values, int lanes) {
  combine_over_lanes<kCount>(values, lanes, [](W a, W b) { return a + b; });
}

// The sum of `count` values, `stride` apart.
template <class W>
__device__ __forceinline__ W sum_of(const W* values, int count, int stride) {
  W total = values[0];
#pragma unroll 4
  for (int i = 1; i < count; ++i) total += values[i * stride];
  return total;
}

// Calls write(column, i, total) with the total of value i over each column of the block, which has
// at most kThreads threads. All threads share that work, after one barrier. Call it once.
template <int kCount, int kThreads, class W, class Write>
__device__ __forceinline__ void write_column_totals(const W* values, Write write) {
  constexpr int kPitch = kThreads + 1;  // so that neighbouring threads read different banks
  __shared__ W shared[kCount * kPitch];
  const int columns = blockDim.x, thread = threadIdx.y * columns + threadIdx.x;
  DYRELU_UNROLL
  for (int i = 0; i < kCount; ++i) shared[i * kPitch + thread] = values[i];
  __syncthreads();
  DYRELU_NO_UNROLL
  for (int at = thread; at < columns * kCount; at += columns * blockDim.y) {
    const int column = at / kCount, i = at % kCount;
    write(column, i, sum_of(shared + i * kPitch + column, blockDim.y, columns));
  }
}

// Gives the threads with threadIdx.y == 0 the totals of their column. The whole block must call it;
// `shared` has kCount numbers for each thread, and is free again on return.
template <int kCount, class W>
__device__ __forceinline__ void sum_over_block_rows(W* values, W* shared) {
  const int threads = blockDim.x * blockDim.y;
  W* mine = shared + threadIdx.y * blockDim.x + threadIdx.x;
  for (unsigned rows = blockDim.y; rows > 1;) {
    const unsigned kept = (rows + 1) / 2;
    if (kept <= threadIdx.y && threadIdx.y < rows) {
      DYRELU_UNROLL
      for (int i = 0; i < kCount; ++i) mine[i * threads] = values[i];
    }
    __syncthreads();
    // Each row is written once, so one barrier a round is enough.
    if (threadIdx.y + kept < rows) {
      DYRELU_UNROLL
      for (int i = 0; i < kCount; ++i) values[i] += mine[i * threads + kept * blockDim.x];
    }
    rows = kept;
  }
  __syncthreads();
}

// Gives every thread the values of the first one in its column, on the same terms.
template <int kCount, class W>
__device__ __forceinline__ void broadcast_first_row(W* values, W* shared) {
  W* first = shared + threadIdx.x;
  if (threadIdx.y == 0) {
    DYRELU_UNROLL
    for (int i = 0; i < kCount; ++i) first[i * blockDim.x] = values[i];
  }
  __syncthreads();
  DYRELU_UNROLL
  for (int i = 0; i < kCount; ++i) values[i] = first[i * blockDim.x];
  __syncthreads();
}

}  // namespace dyrelu::cuda
