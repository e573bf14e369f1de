// The loop for tensors whose channels are adjacent: each lane of a vector is a channel.
#pragma once

#include <algorithm>

#include "cpu/streams.h"

namespace dyrelu::cpu {

// Reads the tables' entries for `count` adjacent channels, one into each lane.
template <class W>
struct LaneReader {
  int64_t n, c;
  int count;

  // Out of line: it runs once for each parameter, which would multiply the kernels' size.
  __attribute__((noinline)) Vector<W> operator()(const W* table, Strides strides) const {
    const W* first = table + strides.index(n, c);
    if (strides.channel == 1) return load(first, count);
    if (strides.channel == 0) return Math<Vector<W>>::splat(*first);
    return gather(first, int(strides.channel), count);
  }
};

template <class P, class T>
void sweep_channels_last(const Sweep& s, const Tiling& tiling, int64_t first, int64_t last) {
  using W = Wide<T>;
  using V = Vector<W>;
  constexpr int kParameters = at_least_one(P::kParameters), kSums = at_least_one(P::kSums);
  constexpr int kRunningSums = P::kSums - P::kDerivedSums;
  constexpr int kVectors = kMaxInterleavedChannels / kLanes<W>;
  constexpr int kSummedTogether = 8;  // position sums that share their shuffles
  constexpr int kGroup = Streams<P, T>::kGroup;
  constexpr int64_t kStripElements = (sizeof(T) == 2 ? 2 : 1) * kStripBytes / sizeof(T);
  const Streams<P, T> streams(s, tiling);
  const int64_t channels = s.shape.channels, positions = s.shape.positions;
  const int rows = int(std::clamp<int64_t>(kStripElements / channels / kGroup * kGroup,
                                           kMinStripPositions, kMaxStripPositions));

  V staged[kVectors][kParameters], totals[kVectors][kSums];
  Tile staged_for{-1};
  for (int64_t index = first; index < last; ++index) {
    const Tile tile = tiling.tile(index);
    const VectorSpan<W> span(tile.channels);
    if (tile.sample != staged_for.sample || tile.channel != staged_for.channel) {
      staged_for = tile;
      for (int v = 0; v < span.vectors(); ++v) {
        const LaneReader<W> reader{tile.sample, tile.channel + span.start(v), span.tail_count};
        P::load(s, reader, staged[v]);
      }
    }
    if constexpr (P::kSums > 0) std::memset(totals, 0, span.vectors() * sizeof totals[0]);

    for (int done = 0; done < tile.positions; done += rows) {
      const int strip = std::min(rows, tile.positions - done);
      const int64_t position = tile.sample * positions + tile.position + done;
      V position_sums[kMaxStripPositions];
      if constexpr (P::kSumsPositions) std::fill_n(position_sums, strip, V{});
      // The strip is read a column at a time, but the next one is fetched in memory's order.
      int64_t upcoming = (position + rows) * channels + tile.channel;

      const auto apply = [&](int v, int at, auto count) __attribute__((always_inline)) {
        V p[kParameters], sums[kSums];
        DYRELU_UNROLL
        for (int j = 0; j < P::kParameters; ++j) p[j] = staged[v][j];
        DYRELU_UNROLL
        for (int j = 0; j < kRunningSums; ++j) sums[j] = totals[v][j];
        streams.run(
            strip, count, position * channels + tile.channel + at, channels, upcoming, p, sums,
            [&](Array table, int i) { return Math<V>::splat(table.as<W>()[position + i]); },
            [&](int i, V term) {
              if (v == span.whole) term = span.tail_is_new > 0 ? term : V{};
              position_sums[i] += term;
            });
        upcoming += strip * kLanes<W>;
        DYRELU_UNROLL
        for (int j = 0; j < kRunningSums; ++j) totals[v][j] = sums[j];
      };
      span.for_each(apply, streams.whole);

      if constexpr (P::kSumsPositions) {
        W* out =
            s.position_sums.as<W>() + tile.position_sums_row * positions + tile.position + done;
        int i = 0;
        for (; i + kSummedTogether <= strip; i += kSummedTogether)
          sum_lanes<kSummedTogether>(position_sums + i, out + i);
        for (; i < strip; ++i) sum_lanes<1>(position_sums + i, out + i);
      }
    }

    if constexpr (P::kSums > 0) {
      if (!s.sums) continue;
      for (int v = 0; v < span.vectors(); ++v) P::finish(staged[v], totals[v]);
      W* out = s.sums.as<W>() + (tile.sums_row * channels + tile.channel) * kSums;
      span.for_each_lane([&](int v, int lane, int c) __attribute__((always_inline)) {
        DYRELU_UNROLL
        for (int j = 0; j < kSums; ++j) out[c * kSums + j] = totals[v][j][lane];
      });
    }
  }
}

}  // namespace dyrelu::cpu
