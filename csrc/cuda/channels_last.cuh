// The kernel for tensors whose channels are adjacent.
//
// threadIdx.x picks a pack of channels, whose parameters and sums stay in registers while the
// thread walks down the positions. The block's rows take turns at those. Where packs are not
// aligned in memory, neighbouring threads take neighbouring channels instead, so that accesses
// coalesce.
#pragma once

#include <algorithm>

#include "cuda/collectives.cuh"
#include "cuda/pack.cuh"

namespace dyrelu::cuda {

struct ChannelsLastPlan {
  unsigned tiles;  // blocks side by side across the channels
  unsigned parts;  // blocks one after another down a sample's positions
  int length;      // positions in a part
  bool aligned;
};

template <class P, class T>
constexpr int kRegistersPerChannel = (P::kParameters + P::kSums) * sizeof(Wide<T>) / 4;

// 16 bytes, unless so many channels' parameters and sums would not fit in registers (K > 2).
template <class P, class T>
constexpr int channels_per_thread() {
  int count = kPackBytes / sizeof(T);
  while (count * kRegistersPerChannel<P, T> > kChannelsLastMaxRegisters) count /= 2;
  return count;
}

// Packs of each tensor that a thread loads before it uses the first.
template <class P>
constexpr int kChannelsLastUnroll = P::kWrites || P::kSumsPositions || P::kReadsResidual ? 2 : 4;

// The blocks that must fit on a multiprocessor. It caps the registers at 128 where that is plenty,
// since left to choose for itself the compiler spills to reach the next step of occupancy.
template <class P, class T, int kPack>
constexpr int kChannelsLastMinBlocks =
    sizeof(T) < 8 && kRegistersPerChannel<P, T> * kPack <= kChannelsLastMaxCappedRegisters &&
            !P::kSumsPositions && !P::kLongFormula && !P::kWritesResidualGrad
        ? 512 / kChannelsLastThreads
        : 1;

// This thread's share of the tensor: a pack of channels, down one part of a sample's positions.
template <int kPack>
struct Strip {
  unsigned part, tile;
  int pitch, gap;        // channels between threads, and between one thread's own
  int64_t tile_channel;  // the block's first
  int64_t c;             // this thread's first
  unsigned own = 0;      // a bit for each of its channels that exists
  int64_t origin;        // the part's first position
  int length;            // its positions
  int64_t start, step;   // this thread's first element, and the elements to its next position

  __device__ __forceinline__ Strip(const Shape& shape, const ChannelsLastPlan& plan) {
    part = blockIdx.x / plan.tiles, tile = blockIdx.x - part * plan.tiles;
    pitch = plan.aligned ? kPack : 1, gap = plan.aligned ? 1 : blockDim.x;
    tile_channel = int64_t(tile) * (blockDim.x * kPack), c = tile_channel + threadIdx.x * pitch;
    DYRELU_UNROLL
    for (int i = 0; i < kPack; ++i) own |= unsigned(c + i * gap < shape.channels) << i;
    origin = int64_t(part) * plan.length;
    const int64_t left = shape.positions - origin;
    length = left < plan.length ? int(left) : plan.length;
    start = (blockIdx.y * shape.positions + origin + threadIdx.y) * shape.channels + c;
    step = blockDim.y * shape.channels;
  }

  // Channel i of the threads in this column of the block.
  __device__ __forceinline__ int64_t channel(int column, int i) const {
    return tile_channel + (column * pitch + i * gap);
  }
  __device__ __forceinline__ int64_t sums_row(const ChannelsLastPlan& plan) const {
    return int64_t(blockIdx.y) * plan.parts + part;
  }
};

template <class P, class T, int kPack>
static __global__ void __launch_bounds__(kChannelsLastThreads,
                                         (kChannelsLastMinBlocks<P, T, kPack>))
    channels_last_kernel(const Sweep s, const ChannelsLastPlan plan) {
  using W = Wide<T>;
  constexpr int kParameters = at_least_one(P::kParameters), kSums = at_least_one(P::kSums);
  constexpr int kUnroll = kChannelsLastUnroll<P>;
  __shared__ Pack<W, kPack> staged[kParameters][kWarp];
  const int64_t n = blockIdx.y, channels = s.shape.channels, positions = s.shape.positions;
  const Strip<kPack> strip(s.shape, plan);
  const int width = blockDim.x * kPack, rows = blockDim.y;

  // Neighbouring threads fetch neighbouring channels' parameters, once for the whole block.
  DYRELU_NO_UNROLL
  for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < width; i += blockDim.x * rows) {
    W fetched[kParameters] = {};
    const int64_t channel = strip.channel(i / kPack, i % kPack);
    if (channel < channels) P::load(s, ChannelReader<W>{n, channel}, fetched);
    DYRELU_UNROLL
    for (int j = 0; j < kParameters; ++j) staged[j][i / kPack].elements[i % kPack] = fetched[j];
  }
  __syncthreads();
  W p[kPack][kParameters], sums[kPack][kSums] = {};
  DYRELU_UNROLL
  for (int j = 0; j < kParameters; ++j) {
    const Pack<W, kPack> parameter = staged[j][threadIdx.x];
    DYRELU_UNROLL
    for (int i = 0; i < kPack; ++i) p[i][j] = parameter.elements[i];
  }

  const int64_t first_position = n * positions + strip.origin;
  int64_t start = strip.start;
  // Every thread makes every round, since the shuffles need the whole warp.
  DYRELU_NO_UNROLL
  for (int done = 0; done < strip.length; done += kUnroll * rows, start += kUnroll * strip.step) {
    InFlight<P, T, kPack, kUnroll> packs;
    W scale[kUnroll] = {}, score_grad[kUnroll] = {}, position_sums[kUnroll] = {};
    DYRELU_UNROLL
    for (int u = 0; u < kUnroll; ++u) {
      const int row = done + u * rows + threadIdx.y;
      packs.masks[u] = row < strip.length ? strip.own : 0;
      if (row >= strip.length) continue;
      if (P::kReadsScale) scale[u] = s.scale.values.as<W>()[first_position + row];
      if (P::kReadsScoreGrad) score_grad[u] = s.pooling.score_grad.as<W>()[first_position + row];
    }
    packs.load(s, start, strip.step, plan.aligned, strip.gap);
    DYRELU_UNROLL
    for (int u = 0; u < kUnroll; ++u) {
      if (!packs.masks[u]) continue;
      W out[kPack], residual_grad[kPack];
      DYRELU_UNROLL
      for (int i = 0; i < kPack; ++i) {
        // Past the last channel, elements and parameters are 0 and the sums are never written.
        const Inputs<W> in = packs.inputs(u, i, s.scale.limited(scale[u]), score_grad[u]);
        const Results<W> results = P::apply(in, p[i], sums[i]);
        out[i] = results.out, residual_grad[i] = results.residual_grad;
        position_sums[u] += results.position_term;
      }
      packs.store(s, u, start + u * strip.step, out, residual_grad, plan.aligned, strip.gap);
    }
    if constexpr (P::kSumsPositions) {
      sum_over_lanes<kUnroll>(position_sums, blockDim.x);
      W* out = s.position_sums.as<W>() + (n * plan.tiles + strip.tile) * positions + strip.origin;
      DYRELU_UNROLL
      for (int u = 0; u < kUnroll; ++u) {
        if (threadIdx.x == 0 && packs.masks[u])
          out[done + u * rows + threadIdx.y] = position_sums[u];
      }
    }
  }

  if constexpr (P::kSums > 0) {
    if (!s.sums) return;
    W totals[kPack * kSums];
    DYRELU_UNROLL
    for (int i = 0; i < kPack; ++i) {
      P::finish(p[i], sums[i]);
      DYRELU_UNROLL
      for (int j = 0; j < kSums; ++j) totals[i * kSums + j] = sums[i][j];
    }
    W* out = s.sums.as<W>() + strip.sums_row(plan) * channels * kSums;
    write_column_totals<kPack * kSums, kChannelsLastThreads>(
        totals, [&](int column, int i, W total) {
          const int64_t channel = strip.channel(column, i / kSums);
          if (channel < channels) out[channel * kSums + i % kSums] = total;
        });
  }
}

template <class P, class T>
Grid<ChannelsLastPlan> plan_channels_last(Stream stream, const Sweep& s, bool sums) {
  constexpr int kPack = channels_per_thread<P, T>();
  const auto [samples, channels, positions, channels_last] = s.shape;
  const int64_t packs = ceil_div(channels, kPack);
  ChannelsLastPlan plan{};
  plan.aligned = starts_on_packs(s) && channels % kPack == 0;
  // Position sums need a power of 2, for the shuffles. Otherwise a block spans all the channels if
  // it can, or else one cache line of them. Lines make for many blocks with few parameters and few
  // parts of sums, so a sweep that sums takes them wherever they fit.
  constexpr int64_t kCacheLineBytes = 128;
  constexpr int64_t kLine = std::min<int64_t>(kCacheLineBytes / sizeof(Pack<T, kPack>), kWarp);
  const bool by_lines = plan.aligned && (packs > kWarp || (sums && packs % kLine == 0));
  // On a small map, a line's many rows of threads would each be left with a few positions.
  int64_t lines = 1;
  while (lines * kLine < kWarp &&
         positions * lines * kLine < kChannelsLastThreads * kChannelsLastMinSteps)
    lines *= 2;
  const int64_t columns = P::kSumsPositions
                              ? round_up_to_power_of_2(packs, kWarp)
                              : (by_lines ? even_chunk(ceil_div(packs, kLine), lines) * kLine
                                          : even_chunk(packs, kWarp));
  const int64_t rows = kChannelsLastThreads / columns;

  plan.tiles = grid_extent(ceil_div(packs, columns));
  const int64_t steps = ceil_div(positions, rows);
  const int64_t threads = samples * plan.tiles * kChannelsLastThreads;
  const bool many_waves = steps * threads >= kChannelsLastManyWaves * threads_to_fill(stream);
  // Its registers allow half as many resident threads as the planar kernel has, so each counts
  // twice.
  plan.length =
      int(rows * (sums ? steps_per_part(stream, steps, 2 * threads, kChannelsLastMinSteps)
                       : even_chunk(steps, kChannelsLastMinSteps * (many_waves ? 2 : 1))));
  plan.parts = grid_extent(ceil_div(positions, plan.length));
  return {plan,
          grid_extent(int64_t(plan.tiles) * plan.parts),
          dim3(unsigned(columns), unsigned(rows)),
          {plan.parts, plan.tiles}};
}

template <class P, class T>
PartialSums launch_channels_last(Stream stream, Sweep s, Workspace& workspace) {
  const auto grid = plan_channels_last<P, T>(stream, s, P::kSums > 0 && s.sums);
  const PartialSums partial = split_sums(s, P::kSums, grid.parts, workspace);
  launch_sweep(stream, channels_last_kernel<P, T, channels_per_thread<P, T>()>, grid, s, P::kSums);
  return partial;
}

}  // namespace dyrelu::cuda
