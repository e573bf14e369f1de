// The kernel for backend/softmax.h: a block takes a sample, and its threads take turns at the
// positions.
#pragma once

#include "backend/softmax.h"
#include "cuda/collectives.cuh"

namespace dyrelu::cuda {

// The block size is a constant, so that the compiler can see which loads a store cannot reach.
template <class W, int kBlock>
struct SoftmaxRow {
  int64_t positions;
  W* values;
  const W* attention;
  W* shared;

  __device__ __forceinline__ W largest() const {
    const auto greater = [](W a, W b) { return a < b ? b : a; };
    W top = -INFINITY;
#pragma unroll 4
    for (int64_t i = threadIdx.x; i < positions; i += kBlock) top = greater(top, values[i]);
    return over_block(top, greater);
  }

  template <class F>
  __device__ __forceinline__ W sum(F f) const {
    W total = 0;
#pragma unroll 4
    for (int64_t i = threadIdx.x; i < positions; i += kBlock) total += f(values[i], attention[i]);
    return over_block(total, [](W a, W b) { return a + b; });
  }

  template <class F>
  __device__ __forceinline__ void replace(F f) const {
#pragma unroll 4
    for (int64_t i = threadIdx.x; i < positions; i += kBlock)
      values[i] = f(values[i], attention[i]);
  }

  // Gives every thread the same result.
  template <class Combine>
  __device__ __forceinline__ W over_block(W value, Combine combine) const {
    combine_over_lanes<1>(&value, kWarp, combine);
    if (threadIdx.x % kWarp == 0) shared[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = shared[threadIdx.x % (kBlock / kWarp)];
    __syncthreads();
    combine_over_lanes<1>(&value, kBlock / kWarp, combine);
    return value;
  }
};

template <class W, int kBlock>
static __global__ void __launch_bounds__(kBlock, 1) softmax_kernel(const Softmax s) {
  __shared__ W shared[kBlock / kWarp];
  const int64_t start = blockIdx.x * s.positions;
  const W* attention = s.attention ? s.attention.as<W>() : s.values.as<W>();
  run_softmax<W>(
      s, SoftmaxRow<W, kBlock>{s.positions, s.values.as<W>() + start, attention + start, shared});
}

template <class W>
void launch_softmax(Stream stream, const Softmax& s) {
  const bool is_short = s.positions <= kShortSoftmax;
  launch(
      stream,
      is_short ? softmax_kernel<W, kShortSoftmaxThreads> : softmax_kernel<W, kLongSoftmaxThreads>,
      grid_extent(s.samples), is_short ? kShortSoftmaxThreads : kLongSoftmaxThreads, s);
}

}  // namespace dyrelu::cuda
