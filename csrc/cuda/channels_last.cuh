// The kernel for tensors whose channels are adjacent.
//
// threadIdx.x picks a pack of channels, whose parameters and sums stay in registers while the
// thread walks down the positions. The block's rows take turns at those. Where packs are not
// aligned in memory, neighbouring threads take neighbouring channels instead, so that accesses
// coalesce.
#pragma once

#include <algorithm>

#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"

namespace dyrelu::cuda {

constexpr int kChannelsLastThreads = 128;

struct ChannelsLastPlan {
  unsigned tiles;  // blocks side by side across the channels
  unsigned parts;  // blocks one after another down a sample's positions
  int length;      // positions in a part
  bool aligned;
};

// 16 bytes, unless so many channels' parameters and sums would not fit in registers (K > 2).
template <class P, class T>
constexpr int channels_per_thread() {
  constexpr int kRegisters = (P::kParameters + P::kSums) * sizeof(Wide<T>) / 4;
  int count = kPackBytes / sizeof(T);
  while (count * kRegisters > 112) count /= 2;
  return count;
}

// Packs of each tensor that a thread loads before it uses the first.
template <class P>
constexpr int kChannelsLastUnroll = P::kWrites || P::kSumsPositions ? 2 : 4;

// As kPlanarResidents: 128 registers where those are plenty.
template <class P, class T, int kPack>
constexpr int kChannelsLastResidents = sizeof(T) < 8 && (P::kParameters + P::kSums) * kPack <= 48 &&
                                               !P::kSumsPositions && !P::kLongFormula
                                           ? 4
                                           : 1;

template <class P, class T, int kPack>
static __global__ void __launch_bounds__(kChannelsLastThreads,
                                         (kChannelsLastResidents<P, T, kPack>))
    channels_last_kernel(const Sweep s, const ChannelsLastPlan plan) {
  using W = Wide<T>;
  constexpr int kParameters = room_for(P::kParameters), kSums = room_for(P::kSums);
  constexpr int kUnroll = kChannelsLastUnroll<P>;
  __shared__ Pack<W, kPack> staged[kParameters][kWarp];
  const int64_t n = blockIdx.y, channels = s.shape.channels, positions = s.shape.positions;
  const unsigned part = blockIdx.x / plan.tiles, tile = blockIdx.x - part * plan.tiles;
  const int width = blockDim.x * kPack, rows = blockDim.y;
  const int pitch = plan.aligned ? kPack : 1, gap = plan.aligned ? 1 : blockDim.x;
  const int64_t first_channel = int64_t(tile) * width, c = first_channel + threadIdx.x * pitch;

  // Neighbouring threads fetch neighbouring channels' parameters, once for the whole block.
  DYRELU_NO_UNROLL
  for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < width; i += blockDim.x * rows) {
    W fetched[kParameters] = {};
    const int64_t channel = first_channel + i / kPack * pitch + i % kPack * gap;
    if (channel < channels) P::load(s, n, channel, fetched);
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

  const int64_t origin = int64_t(part) * plan.length, left = positions - origin;
  const int length = left < plan.length ? int(left) : plan.length;
  unsigned own = 0;
  DYRELU_UNROLL
  for (int i = 0; i < kPack; ++i) own |= unsigned(c + i * gap < channels) << i;
  const int64_t first_position = n * positions + origin, step = rows * channels;
  int64_t start = (first_position + threadIdx.y) * channels + c;

  // Every thread makes every round, since the shuffles need the whole warp.
  DYRELU_NO_UNROLL
  for (int done = 0; done < length; done += kUnroll * rows, start += kUnroll * step) {
    InFlight<P, T, kPack, kUnroll> packs;
    W attention[kUnroll] = {}, score_grad[kUnroll] = {}, position_sums[kUnroll] = {};
    DYRELU_UNROLL
    for (int u = 0; u < kUnroll; ++u) {
      const int row = done + u * rows + threadIdx.y;
      packs.masks[u] = row < length ? own : 0;
      if (row >= length) continue;
      if (P::kReadsAttention) attention[u] = s.attention.as<W>()[first_position + row];
      if (P::kReadsScoreGrad) score_grad[u] = s.score_grad.as<W>()[first_position + row];
    }
    packs.load(s, start, step, plan.aligned, gap);
    DYRELU_UNROLL
    for (int u = 0; u < kUnroll; ++u) {
      if (!packs.masks[u]) continue;
      W out[kPack];
      DYRELU_UNROLL
      for (int i = 0; i < kPack; ++i) {
        // Past the last channel, elements and parameters are 0 and the sums are never written.
        const Inputs<W> in{packs.x[u].wide(i), packs.grad[u].wide(i),
                           limit_attention(s, attention[u]), score_grad[u]};
        const Results<W> results = P::apply(in, p[i], sums[i]);
        out[i] = results.out;
        position_sums[u] += results.position_term;
      }
      packs.store(s, u, start + u * step, out, plan.aligned, gap);
    }
    if constexpr (P::kSumsPositions) {
      sum_over_lanes<kUnroll>(position_sums, blockDim.x);
      W* out = s.position_sums.as<W>() + (n * plan.tiles + tile) * positions + origin;
      DYRELU_UNROLL
      for (int u = 0; u < kUnroll; ++u) {
        if (threadIdx.x == 0 && packs.masks[u])
          out[done + u * rows + threadIdx.y] = position_sums[u];
      }
    }
  }

  if constexpr (P::kSums > 0) {
    if (!s.sums) return;
    // Several channels share each round of barriers, as far as a small buffer allows.
    constexpr int kAtOnce =
        kSums * kPack * sizeof(W) <= 64 ? kPack : (kSums <= 8 && kPack > 1 ? 2 : 1);
    __shared__ W shared[kAtOnce * kSums * kChannelsLastThreads];
    W* out = s.sums.as<W>() + ((n * plan.parts + part) * channels + c) * kSums;
    DYRELU_UNROLL
    for (int first = 0; first < kPack; first += kAtOnce) {
      DYRELU_UNROLL
      for (int i = first; i < first + kAtOnce; ++i) P::finish(p[i], sums[i]);
      W totals[kAtOnce * kSums];
      DYRELU_UNROLL
      for (int j = 0; j < kAtOnce * kSums; ++j) totals[j] = sums[first + j / kSums][j % kSums];
      sum_over_block_rows<kAtOnce * kSums>(totals, shared);
      DYRELU_UNROLL
      for (int j = 0; j < kAtOnce * kSums; ++j) {
        const int i = first + j / kSums;
        if (threadIdx.y == 0 && own >> i & 1) out[i * gap * kSums + j % kSums] = totals[j];
      }
    }
  }
}

template <class P, class T>
Unsummed launch_channels_last(const Sweep& s, Workspace& workspace) {
  constexpr int kPack = channels_per_thread<P, T>();
  const auto [samples, channels, positions, channels_last] = s.shape;
  const int64_t packs = ceil_div(channels, kPack);
  ChannelsLastPlan plan{};
  plan.aligned = starts_on_packs(s) && channels % kPack == 0;
  // Position sums need a power of 2, for the shuffles. Otherwise a block spans all the channels if
  // it can, or else one 128-byte line of them. Lines make for many blocks with few parameters and
  // few parts of sums, so a sweep that sums takes them wherever they fit.
  constexpr int64_t kLine = std::min<int64_t>(128 / sizeof(Pack<T, kPack>), kWarp);
  const bool by_lines = plan.aligned && (packs > kWarp || (s.sums && packs % kLine == 0));
  const int64_t columns = P::kSumsPositions ? round_up_to_power_of_2(packs, kWarp)
                                            : (by_lines ? kLine : even_run(packs, kWarp));
  const int64_t rows = kChannelsLastThreads / columns;

  plan.tiles = grid_extent(ceil_div(packs, columns));
  // Each thread takes enough positions to repay its parameters and, if it sums, the reduction.
  const int64_t turns = ceil_div(positions, rows);
  // Its registers allow fewer resident threads than the planar kernel has, so fewer fill the
  // device.
  const int64_t threads = samples * plan.tiles * kChannelsLastThreads;
  plan.length = int(
      rows * (s.sums ? run_of_sum(turns, 2 * threads, 8)
                     : even_run(turns, turns * threads < 8 * threads_to_fill_device() ? 8 : 16)));
  plan.parts = grid_extent(ceil_div(positions, plan.length));
  return launch_sweep(channels_last_kernel<P, T, kPack>,
                      grid_extent(int64_t(plan.tiles) * plan.parts),
                      dim3(unsigned(columns), unsigned(rows)), s, plan, P::kSums,
                      {plan.parts, plan.tiles}, workspace);
}

}  // namespace dyrelu::cuda
