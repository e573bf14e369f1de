// Small matrix products, where one launch for product, bias and gate matters more than peak rate.
#pragma once

#include "backend/product.h"
#include "cuda/collectives.cuh"
#include "cuda/pack.cuh"

namespace dyrelu::cuda {

template <class W>
__device__ __forceinline__ void write_output(const Product& p, int64_t row, int64_t column,
                                             W total) {
  const int64_t at = row * p.columns + column;
  p.out.as<W>()[at] = p.epilogue.apply(
      total, column, at, [](Array table, int64_t index) { return table.as<W>()[index]; },
      [](Array table, int64_t index, W value) { table.as<W>()[index] = value; });
}

// The epilogue alone, after cuBLAS: a thread for each output.
template <class W>
static __global__ void __launch_bounds__(kProductThreads, 1)
    epilogue_kernel(const Product p, const unsigned blocks_across) {
  const unsigned row = blockIdx.x / blocks_across;
  const int64_t column = int64_t(blockIdx.x - row * blocks_across) * blockDim.x + threadIdx.x;
  if (column < p.columns) write_output(p, row, column, p.out.as<W>()[row * p.columns + column]);
}

// A tile of the output belongs to `lanes` neighbouring threads in each row of the block, which take
// turns along the depth. With kPacked, the tile's columns of the right factor are one aligned pack.
template <class W, bool kPacked>
static __global__ void __launch_bounds__(kProductThreads, 1)
    product_kernel(const Product p, const int lanes, const unsigned tiles_across) {
  constexpr int kTile = kProductTile, kLeftSums = kTile * kTile, kTotals = kLeftSums + kTile;
  __shared__ W shared[kTotals * kProductThreads];
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  const unsigned tile = thread / lanes, lane = thread % lanes;
  const int64_t row = int64_t(tile / tiles_across) * kTile, column = tile % tiles_across * kTile;

  // Past the edge the last row or column is computed again, and not stored.
  const W *left[kTile], *right[kTile];
  DYRELU_UNROLL
  for (int i = 0; i < kTile; ++i) {
    left[i] = p.left.values.as<W>() + (row + i < p.rows ? row + i : p.rows - 1) * p.left.stride;
    right[i] = p.right.values.as<W>() +
               (column + i < p.columns ? column + i : p.columns - 1) * p.right.stride;
  }
  W totals[kTotals] = {};
  const int depth = int(p.depth), step = blockDim.y * lanes;
#pragma unroll 4
  for (int k = threadIdx.y * lanes + lane; k < depth; k += step) {
    Pack<W, kTile> a, b;
    if (kPacked) b = *reinterpret_cast<const Pack<W, kTile>*>(right[0] + k * p.right.depth_stride);
    DYRELU_UNROLL
    for (int i = 0; i < kTile; ++i) {
      a.insert(i, left[i][k * p.left.depth_stride]);
      if (!kPacked) b.insert(i, right[i][k * p.right.depth_stride]);
      totals[kLeftSums + i] += a.wide(i);
    }
    DYRELU_UNROLL
    for (int i = 0; i < kLeftSums; ++i) {
      totals[i] = mul_add(a.wide(i / kTile), b.wide(i % kTile), totals[i]);
    }
  }
  sum_over_lanes<kTotals>(totals, lanes);
  sum_over_block_rows<kTotals>(totals, shared);
  if (threadIdx.y != 0) return;

  // Through shared memory, so that the lanes can divide the epilogues among them.
  W* mine = shared + threadIdx.x;
  DYRELU_UNROLL
  for (int i = 0; i < kTotals; ++i) mine[i * kProductThreads] = totals[i];
  for (int i = lane; i < kLeftSums; i += lanes) {
    const int64_t r = row + i / kTile, c = column + i % kTile;
    if (r >= p.rows || c >= p.columns) continue;
    write_output(p, r, c, mine[i * kProductThreads]);
    if (p.left_sums && c == 0)
      p.left_sums.as<W>()[r] = mine[(kLeftSums + i / kTile) * kProductThreads];
  }
}

inline int lanes_per_tile(const Product& p, int64_t tiles, bool packed) {
  int limit = packed && p.depth >= kDeepProduct ? kProductLanesWhenDeep : kProductLanes;
  if (p.left.depth_stride != 1 && tiles >= kManyProductTiles) limit = kProductLanesForManyTiles;
  return round_up_to_power_of_2(ceil_div(p.depth, kProductTermsPerLane), limit);
}

template <class W>
void launch_product(Stream stream, const Product& p) {
  if (p.depth == 0) {
    const int width = round_up_to_power_of_2(std::max<int64_t>(p.columns, kWarp), kProductThreads);
    const unsigned across = grid_extent(ceil_div(p.columns, width));
    return launch(stream, epilogue_kernel<W>, grid_extent(p.rows * across), width, p, across);
  }
  const bool packed = p.right.stride == 1 && p.columns % kProductTile == 0 &&
                      p.right.depth_stride % kProductTile == 0 &&
                      uintptr_t(p.right.values.data) % sizeof(Pack<W, kProductTile>) == 0;
  const unsigned tiles_across = grid_extent(ceil_div(p.columns, kProductTile));
  const int64_t tiles = ceil_div(p.rows, kProductTile) * tiles_across;
  const int lanes = lanes_per_tile(p, tiles, packed);
  const int rows =
      round_up_to_power_of_2(ceil_div(p.depth, kProductTermsPerRow), kProductThreads / kWarp);
  const int width = kProductThreads / rows;
  launch(stream, packed ? product_kernel<W, true> : product_kernel<W, false>,
         unsigned(ceil_div(grid_extent(tiles * lanes), width)), dim3(width, rows), p, lanes,
         tiles_across);
}

}  // namespace dyrelu::cuda
