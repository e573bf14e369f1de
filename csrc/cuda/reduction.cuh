// The kernel for backend/reduction.h: threadIdx.x picks an output, and its column of the block is
// the team.
#pragma once

#include "backend/reduction.h"
#include "cuda/collectives.cuh"

namespace dyrelu::cuda {

constexpr int kMaxTotals = 3;

struct BlockColumn {
  bool has_output;  // a column past the last output does nothing but reach the barriers
  double* shared;

  template <int kCount, class Add>
  __device__ __forceinline__ Totals<kCount> sum(int64_t terms, Add add) const {
    static_assert(kCount <= kMaxTotals);
    Totals<kCount> totals{};
    if (!has_output) terms = 0;
#pragma unroll 4
    for (int64_t t = threadIdx.y; t < terms; t += blockDim.y) add(t, totals.values);
    if (blockDim.y == 1) return totals;
    sum_over_block_rows<kCount>(totals.values, shared);
    broadcast_first_row<kCount>(totals.values, shared);
    return totals;
  }

  template <class F>
  __device__ __forceinline__ void for_each(int64_t count, F f) const {
    if (!has_output) return;
    for (int64_t t = threadIdx.y; t < count; t += blockDim.y) f(t);
  }

  __device__ __forceinline__ bool leads() const { return has_output && threadIdx.y == 0; }
};

template <class Step, class W>
static __global__ void __launch_bounds__(kReductionThreads, 1) reduction_kernel(const Step step) {
  __shared__ double shared[kMaxTotals * kReductionThreads];
  const int64_t wanted = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  const bool has_output = wanted < step.extent.outer * step.extent.inner;
  const int64_t output = has_output ? wanted : 0, o = output / step.extent.inner;
  step.template run<W>(o, output - o * step.extent.inner, BlockColumn{has_output, shared});
}

template <class W, class Step>
void launch_reduction(Stream stream, const Step& step) {
  const Extent& extent = step.extent;
  const int rows =
      round_up_to_power_of_2(ceil_div(extent.terms, kReductionTermsPerThread), kReductionThreads);
  const int columns = kReductionThreads / rows;
  launch(stream, reduction_kernel<Step, W>,
         grid_extent(ceil_div(extent.outer * extent.inner, columns)), dim3(columns, rows), step);
}

}  // namespace dyrelu::cuda
