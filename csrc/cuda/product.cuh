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

template <class W>
void launch_epilogue(Stream stream, const Product& p) {
  const int width = round_up_to_power_of_2(std::max<int64_t>(p.columns, kWarp), kProductThreads);
  const unsigned across = grid_extent(ceil_div(p.columns, width));
  launch(stream, epilogue_kernel<W>, grid_extent(p.rows * across), width, p, across);
}

// A block computes a square tile of the output. It stages a stretch of both factors' depth in
// shared memory. Each thread takes a patch of the tile over a slice of that stretch.
template <class W, int kTile>
struct ProductTile {
  static constexpr int kPatch = 4, kPatchesAcross = kTile / kPatch;
  static constexpr int kSlices = kProductThreads / (kPatchesAcross * kPatchesAcross);
  // A thread's loads from each factor, and the depth from one to the next.
  static constexpr int kLoads = kProductBytesPerThread / sizeof(W), kStep = kProductThreads / kTile;
  static constexpr int kStretch = kLoads * kStep;
  static constexpr int kPitch = kTile + kPatch;  // keeps a warp's stores in different banks
  static constexpr int kShared = std::max(2 * kStretch * kPitch, kSlices * kTile * kTile);
  using Patch = Pack<W, kPatch>;

  // One thread's share of a factor: a row of it, at every kStep-th depth.
  struct Loader {
    int index, first;
    bool exists;
    const W* next;
    int64_t step;
    W values[kLoads];

    // Either way, eight neighbouring threads read neighbouring numbers.
    __device__ __forceinline__ Loader(const Factor& factor, int64_t origin, int64_t size) {
      const int t = threadIdx.x;
      index = factor.stride == 1 ? t % kTile : t / 8 % kTile;
      first = factor.stride == 1 ? t / kTile : t % 8 + t / (8 * kTile) * 8;
      exists = origin + index < size;
      next = factor.values.as<W>() + (origin + index) * factor.stride + first * factor.depth_stride;
      step = kStep * factor.depth_stride;
    }
    __device__ __forceinline__ void load(int depth_left) {
      const int limit = exists ? depth_left - first : 0;
      DYRELU_UNROLL
      for (int i = 0; i < kLoads; ++i, next += step) values[i] = i * kStep < limit ? *next : 0;
    }
    __device__ __forceinline__ void stage(W* staged) const {
      DYRELU_UNROLL
      for (int i = 0; i < kLoads; ++i) staged[(first + i * kStep) * kPitch + index] = values[i];
    }
  };

  static __device__ __forceinline__ void run(const Product& p, unsigned tile, W* shared) {
    const unsigned across = unsigned((p.columns + kTile - 1) / kTile);
    const int64_t row = int64_t(tile / across) * kTile, column = int64_t(tile % across) * kTile;
    const int t = threadIdx.x, slice = t / (kPatchesAcross * kPatchesAcross);
    const int down = t / kPatchesAcross % kPatchesAcross * kPatch,
              over = t % kPatchesAcross * kPatch;
    const bool sums_left = p.left_sums && column == 0 && t < kTile && row + t < p.rows;
    W *const staged_left = shared, *const staged_right = shared + kStretch * kPitch;

    Loader left(p.left, row, p.rows), right(p.right, column, p.columns);
    Patch totals[kPatch] = {};
    W left_sum = 0;
    int depth_left = int(p.depth);
    left.load(depth_left), right.load(depth_left);
    DYRELU_NO_UNROLL
    while (depth_left > 0) {
      left.stage(staged_left), right.stage(staged_right);
      __syncthreads();
      const int count = depth_left < kStretch ? depth_left : kStretch;
      depth_left -= count;
      if (depth_left > 0) left.load(depth_left), right.load(depth_left);  // in flight meanwhile
#pragma unroll 4
      for (int k = slice; k < count; k += kSlices) {
        const Patch a = *reinterpret_cast<const Patch*>(staged_left + k * kPitch + down);
        const Patch b = *reinterpret_cast<const Patch*>(staged_right + k * kPitch + over);
        DYRELU_UNROLL
        for (int i = 0; i < kPatch * kPatch; ++i) {
          W& total = totals[i / kPatch].elements[i % kPatch];
          total = mul_add(a.wide(i / kPatch), b.wide(i % kPatch), total);
        }
      }
      if (sums_left) left_sum += sum_of(staged_left + t, count, kPitch);
      __syncthreads();
    }

    DYRELU_UNROLL
    for (int i = 0; i < kPatch; ++i) {
      *reinterpret_cast<Patch*>(shared + (slice * kTile + down + i) * kTile + over) = totals[i];
    }
    __syncthreads();
    if (sums_left) p.left_sums.as<W>()[row + t] = left_sum;
    DYRELU_NO_UNROLL
    for (int i = t; i < kTile * kTile; i += kProductThreads) {
      const int64_t r = row + i / kTile, c = column + i % kTile;
      if (r < p.rows && c < p.columns)
        write_output(p, r, c, sum_of(shared + i, kSlices, kTile * kTile));
    }
  }
};

// The blocks go to the products in turn.
struct ProductPlan {
  unsigned ends[Products::kMax];
  bool deep[Products::kMax];  // whether it takes small tiles
};

template <class W>
static __global__ void __launch_bounds__(kProductThreads, 2)
    product_kernel(const Products all, const ProductPlan plan) {
  using Wide = ProductTile<W, kProductTile>;
  using Deep = ProductTile<W, kDeepProductTile>;
  constexpr int kShared = Wide::kShared > Deep::kShared ? Wide::kShared : Deep::kShared;
  __shared__ typename Wide::Patch shared[kShared / Wide::kPatch];
  // Chosen by copying: an index that is no constant would move the parameters to local memory.
  Product p = all.items[0];
  unsigned first = 0;
  bool deep = plan.deep[0];
  DYRELU_UNROLL
  for (int i = 1; i < Products::kMax; ++i) {
    if (blockIdx.x >= plan.ends[i - 1])
      p = all.items[i], first = plan.ends[i - 1], deep = plan.deep[i];
  }
  W* const numbers = reinterpret_cast<W*>(shared);
  deep ? Deep::run(p, blockIdx.x - first, numbers) : Wide::run(p, blockIdx.x - first, numbers);
}

template <class W>
void launch_products(Stream stream, const Products& all) {
  ProductPlan plan{};
  int64_t blocks = 0;
  for (int i = 0; i < Products::kMax; ++i) {
    const Product& p = all.items[i];
    const auto tiles = [&](int size) { return ceil_div(p.rows, size) * ceil_div(p.columns, size); };
    // Small tiles read more in all, but spread a long depth over more multiprocessors.
    plan.deep[i] = p.depth > ProductTile<W, kProductTile>::kStretch &&
                   tiles(kProductTile) * kDeepProductIdleFactor < stream.multiprocessors;
    plan.ends[i] = grid_extent(blocks += tiles(plan.deep[i] ? kDeepProductTile : kProductTile));
  }
  launch(stream, product_kernel<W>, unsigned(blocks), kProductThreads, all, plan);
}

}  // namespace dyrelu::cuda
