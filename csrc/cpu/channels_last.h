// The loop for tensors whose channels are adjacent: each lane of a vector is a channel.
#pragma once

#include <algorithm>

#include "cpu/element.h"
#include "cpu/tiling.h"

namespace dyrelu::cpu {

template <class P, class T>
void sweep_channels_last(const Sweep& sweep, const Tiling& tiling, int64_t first, int64_t last) {
  using W = Wide<T>;
  using V = Vector<W>;
  constexpr int kParameters = room_for(P::kParameters), kSums = room_for(P::kSums);
  constexpr int kRunningSums = P::kSums - P::kDerivedSums;
  constexpr int kVectors = kMaxInterleavedChannels / kLanes<W>;
  constexpr int kBlock = 32, kSummedTogether = 8;
  constexpr int kGroup = Streams<P, T>::kGroup;
  const Sweep s = sweep;  // a copy that no store can alias
  const Streams<P, T> streams(s);
  const int64_t channels = s.shape.channels, positions = s.shape.positions;
  // A vector's parameters and sums stay in registers for this many positions. More than a page's
  // worth strays too far from memory's order; half types, less bound by memory, can take two.
  constexpr int64_t kBlockElements = (sizeof(T) == 2 ? 8192 : 4096) / sizeof(T);
  const int rows = int(std::clamp<int64_t>(kBlockElements / channels / kGroup * kGroup, 2, kBlock));

  V staged[kVectors][kParameters], totals[kVectors][kSums];
  Tile staged_for{-1};
  for (int64_t index = first; index < last; ++index) {
    const Tile tile = tiling.tile(index);
    const Cover<W> cover(tile.channels);
    const auto for_each_lane = [&](auto visit) __attribute__((always_inline)) {
      for (int v = 0; v < cover.vectors(); ++v) {
        const int64_t c = tile.channel + (v < cover.whole ? v * kLanes<W> : cover.tail_start);
        DYRELU_NO_UNROLL
        for (int lane = 0; lane < cover.tail_count; ++lane) {
          visit(v, lane, c + lane);
        }
      }
    };

    if (tile.sample != staged_for.sample || tile.channel != staged_for.channel) {
      staged_for = tile;
      std::fill_n(staged[0], kParameters, V{});  // fewer channels than lanes leave some unused
      for_each_lane([&](int v, int lane, int64_t c) __attribute__((always_inline)) {
        W scalars[kParameters];
        P::load(s, tile.sample, c, scalars);
        DYRELU_UNROLL
        for (int j = 0; j < P::kParameters; ++j) staged[v][j][lane] = scalars[j];
      });
    }
    if constexpr (P::kSums > 0) std::memset(totals, 0, cover.vectors() * sizeof totals[0]);

    for (int done = 0; done < tile.positions; done += rows) {
      const int block = std::min(rows, tile.positions - done);
      const int64_t position = tile.sample * positions + tile.position + done;
      V position_sums[kBlock];
      if constexpr (P::kSumsPositions) std::fill_n(position_sums, block, V{});
      // The block is read a column at a time, but the next one is fetched in memory's order.
      int64_t upcoming = (position + rows) * channels + tile.channel;

      const auto apply = [&](int v, int at, auto count) __attribute__((always_inline)) {
        V p[kParameters], sums[kSums];
        DYRELU_UNROLL
        for (int j = 0; j < P::kParameters; ++j) p[j] = staged[v][j];
        DYRELU_UNROLL
        for (int j = 0; j < kRunningSums; ++j) sums[j] = totals[v][j];
        streams.run(
            block, count, position * channels + tile.channel + at, channels, upcoming, p, sums,
            [&](Array table, int i) { return spread<V>(table, position + i); },
            [&](int i, V term) {
              if (v == cover.whole) term = cover.tail_is_new > 0 ? term : V{};
              position_sums[i] += term;
            });
        upcoming += block * kLanes<W>;
        DYRELU_UNROLL
        for (int j = 0; j < kRunningSums; ++j) totals[v][j] = sums[j];
      };
      for (int v = 0; v < cover.whole; ++v) apply(v, v * kLanes<W>, streams.whole);
      if (cover.has_tail) apply(cover.whole, cover.tail_start, cover.tail_count);

      if constexpr (P::kSumsPositions) {
        W* out =
            s.position_sums.as<W>() + tile.position_sums_row * positions + tile.position + done;
        int i = 0;
        for (; i + kSummedTogether <= block; i += kSummedTogether)
          sum_lanes<kSummedTogether>(position_sums + i, out + i);
        for (; i < block; ++i) sum_lanes<1>(position_sums + i, out + i);
      }
    }

    if constexpr (P::kSums > 0) {
      if (!s.sums) continue;
      for (int v = 0; v < cover.vectors(); ++v) P::finish(staged[v], totals[v]);
      W* out = s.sums.as<W>() + tile.sums_row * channels * kSums;
      for_each_lane([&](int v, int lane, int64_t c) __attribute__((always_inline)) {
        DYRELU_UNROLL
        for (int j = 0; j < kSums; ++j) out[c * kSums + j] = totals[v][j][lane];
      });
    }
  }
}

}  // namespace dyrelu::cpu
