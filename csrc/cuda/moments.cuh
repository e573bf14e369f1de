// The kernels that take a norm's moments. They share out the tensor as the sweeps' kernels do. A
// thread's first pivot is one of its first elements, and moves to its mean after each round of
// loads.
#pragma once

#include "cuda/channels_last.cuh"
#include "cuda/planar.cuh"
#include "math/moments.h"

namespace dyrelu::cuda {

struct MomentsPass : PassTraits {
  static constexpr int kSums = kNumbersPerMoments;
};

template <class T>
static __global__ void __launch_bounds__(kPlanarThreads, (kPlanarMinBlocks<MomentsPass, T>))
    planar_moments_kernel(const Sweep s, const PlanarPlan plan) {
  using W = Wide<T>;
  constexpr int kPack = kPackBytes / sizeof(T), kUnroll = kPlanarUnroll<MomentsPass>;
  const Segment<MomentsPass, T> segment(s.shape, plan);
  const int64_t c = segment.first_channel;
  Moments<W> moments{};
  if (c < s.shape.channels) {
    segment.for_each_round(s, plan, c, [&](int64_t, const auto& packs) {
      if (moments.count == 0) {
        DYRELU_UNROLL
        for (int i = 0; i < kPack; ++i) {
          if (packs.masks[0] >> i & 1) moments.pivot = packs.x[0].wide(i);
        }
      }
      W sum = 0, squares = 0;
      int count = 0;
      DYRELU_UNROLL
      for (int u = 0; u < kUnroll; ++u) {
        count += __popc(packs.masks[u]);
        DYRELU_UNROLL
        for (int i = 0; i < kPack; ++i) {
          const W deviation = packs.x[u].wide(i) - moments.pivot;
          add_deviation(packs.masks[u] >> i & 1 ? deviation : 0, sum, squares);
        }
      }
      moments.add(W(count), sum, squares);
      moments.recentre();
    });
  }
  for (int distance = segment.lanes / 2; distance > 0; distance /= 2) {
    moments += {swap_lanes(moments.count, distance), swap_lanes(moments.pivot, distance),
                swap_lanes(moments.sum, distance), swap_lanes(moments.squares, distance)};
  }
  if (segment.lane == 0 && c < s.shape.channels) {
    s.sums.as<Moments<W>>()[segment.sums_row(plan) * s.shape.channels + c] = moments;
  }
}

template <class T, int kPack = channels_per_thread<MomentsPass, T>()>
static __global__ void __launch_bounds__(kChannelsLastThreads,
                                         (kChannelsLastMinBlocks<MomentsPass, T, kPack>))
    channels_last_moments_kernel(const Sweep s, const ChannelsLastPlan plan) {
  using W = Wide<T>;
  constexpr int kUnroll = kChannelsLastUnroll<MomentsPass>;
  const Strip<kPack> strip(s.shape, plan);
  Moments<W> moments[kPack] = {};
  W count = 0;  // the same for all of a thread's channels

  int64_t start = strip.start;
  DYRELU_NO_UNROLL
  for (int row = threadIdx.y; row < strip.length;
       row += kUnroll * blockDim.y, start += kUnroll * strip.step) {
    InFlight<MomentsPass, T, kPack, kUnroll> packs;
    W more = 0;
    DYRELU_UNROLL
    for (int u = 0; u < kUnroll; ++u) {
      const bool inside = row + u * int(blockDim.y) < strip.length;
      packs.masks[u] = inside ? strip.own : 0;
      more += inside;
    }
    packs.load(s, start, strip.step, plan.aligned, strip.gap);
    DYRELU_UNROLL
    for (int i = 0; i < kPack; ++i) {
      Moments<W>& own = moments[i];
      own.count = count;
      if (count == 0) own.pivot = packs.x[0].wide(i);
      W sum = 0, squares = 0;
      DYRELU_UNROLL
      for (int u = 0; u < kUnroll; ++u) {
        if (packs.masks[u]) add_deviation(packs.x[u].wide(i) - own.pivot, sum, squares);
      }
      own.add(more, sum, squares);
      own.recentre();
    }
    count += more;
  }

  Moments<W>* out = s.sums.as<Moments<W>>() + strip.sums_row(plan) * s.shape.channels;
  write_column_totals<kPack, kChannelsLastThreads>(
      moments, [&](int column, int i, Moments<W> total) {
        const int64_t channel = strip.channel(column, i);
        if (channel < s.shape.channels) out[channel] = total;
      });
}

template <class T>
PartialMoments launch_moments(Stream stream, Sweep s, Workspace& workspace) {
  const auto run = [&](auto kernel, const auto& grid) {
    const int64_t samples = s.shape.samples, parts = grid.parts.of_sums;
    s.sums = workspace.allocate(samples * parts * s.shape.channels * kNumbersPerMoments);
    launch_sweep(stream, kernel, grid, s, kNumbersPerMoments);
    return PartialMoments{s.sums, samples, parts};
  };
  if (s.shape.channels_last) {
    return run(channels_last_moments_kernel<T>,
               plan_channels_last<MomentsPass, T>(stream, s, true));
  }
  return run(planar_moments_kernel<T>, plan_planar<MomentsPass, T>(stream, s, true));
}

}  // namespace dyrelu::cuda
