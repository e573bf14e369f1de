// A product whose left factor is a sum still in parts: fc1 after a pool that was split to fill the
// device. Adding the parts here saves a launch.
#pragma once

#include "cuda/product.cuh"

namespace dyrelu::cuda {

constexpr int kPooledWarps = kPooledThreads / kWarp;

// A block takes one row of the output, and each of its warps one column. For the sums, threadIdx.x
// picks a place along the depth and the block's rows share its parts.
template <class W>
static __global__ void __launch_bounds__(kPooledThreads, 1)
    pooled_product_kernel(const Product p, const unsigned blocks_across) {
  __shared__ W partial[kPooledThreads], left[kPooledThreads];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int64_t row = blockIdx.x / blocks_across, across = blockIdx.x % blocks_across;
  const int64_t column = across * kPooledWarps + thread / kWarp, parts = p.left_parts.extent.terms;

  W total = 0;
  for (int64_t first = 0; first < p.depth; first += blockDim.x) {
    const int64_t k = first + threadIdx.x;
    W sum =
        0;  // not float64 as in a reduction, since one multiprocessor adds a whole sample's parts
    if (k < p.depth) {
      const W* terms = p.left_parts.parts.as<W>() + row * parts * p.depth + k;
#pragma unroll 8
      for (int64_t t = threadIdx.y; t < parts; t += blockDim.y) sum += terms[t * p.depth];
    }
    // Its last barrier also waits for the readers of the previous `left`.
    sum_over_block_rows<1>(&sum, partial);
    if (threadIdx.y == 0 && k < p.depth) {
      left[threadIdx.x] = sum;
      if (across == 0) p.left_parts.sums.as<W>()[row * p.depth + k] = sum;
    }
    __syncthreads();
    if (column >= p.columns) continue;
    const W* right = p.right.values.as<W>() + column * p.right.stride + first;
    const int count = p.depth - first < blockDim.x ? int(p.depth - first) : blockDim.x;
#pragma unroll 4
    for (int i = thread % kWarp; i < count; i += kWarp) total = mul_add(left[i], right[i], total);
  }
  sum_over_lanes<1>(&total, kWarp);
  if (thread % kWarp == 0 && column < p.columns) write_output(p, row, column, total);
}

template <class W>
void launch_pooled_product(Stream stream, const Product& p) {
  const int width = round_up_to_power_of_2(p.depth, kPooledThreads);
  const unsigned across = grid_extent(ceil_div(p.columns, kPooledWarps));
  launch(stream, pooled_product_kernel<W>, grid_extent(p.rows * across),
         dim3(width, kPooledThreads / width), p, across);
}

}  // namespace dyrelu::cuda
