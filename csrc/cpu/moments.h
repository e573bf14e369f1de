// The loops that take a norm's moments: one record for each channel of each tile.
#pragma once

#include "cpu/memory.h"
#include "cpu/tiling.h"
#include "math/moments.h"

namespace dyrelu::cpu {

// A tile's row fits in L1, so it is read twice: for its mean, and for the moments about that.
template <class T>
void planar_moments(const Sweep& s, const Tiling& tiling, int64_t first, int64_t last) {
  using W = Wide<T>;
  using V = Vector<W>;
  const int64_t channels = s.shape.channels, positions = s.shape.positions;
  for (int64_t index = first; index < last; ++index) {
    const Tile tile = tiling.tile(index);
    const VectorSpan<W> span(tile.positions);
    const W count = W(tile.positions), per_element = 1 / count;
    const int64_t row_bytes = tile.positions * sizeof(T);
    const T* row = static_cast<const T*>(s.x) +
                   (tile.sample * channels + tile.channel) * positions + tile.position;
    Moments<W>* records = s.sums.as<Moments<W>>() + tile.sums_row * channels + tile.channel;

    for (int c = 0; c < tile.channels; ++c, row += positions) {
      // Each reading prefetches half a row, so that memory is busy during the second one too.
      int64_t ahead = std::max(row_bytes, kPrefetchBytes);
      const auto sum_about = [&](V pivot, V* totals) __attribute__((always_inline)) {
        V others[2] = {};  // a second chain of additions
        if (span.has_tail) {
          const V deviation = load(row + span.tail_start, span.tail_count) - pivot;
          add_deviation(span.tail_is_new > 0 ? deviation : V{}, others[0], others[1]);
        }
        const T* at = row;
        for (int left = span.whole; left > 1; left -= 2, at += 2 * kLanes<W>) {
          prefetch(row, ahead);
          ahead += sizeof(Stored<T>);
          add_deviation(load(at, AllLanes{}) - pivot, totals[0], totals[1]);
          add_deviation(load(at + kLanes<W>, AllLanes{}) - pivot, others[0], others[1]);
        }
        if (span.whole % 2) add_deviation(load(at, AllLanes{}) - pivot, totals[0], totals[1]);
        totals[0] += others[0], totals[1] += others[1];
      };
      V rough[2] = {}, exact[2] = {};
      W sums[2];
      const W start = load(row, span.tail_count)[0];
      sum_about(Math<V>::splat(start), rough);
      sum_lanes<1>(rough, sums);
      const W pivot = start + sums[0] * per_element;
      sum_about(Math<V>::splat(pivot), exact);
      sum_lanes<2>(exact, sums);
      records[c] = {count, pivot, sums[0], sums[1]};
    }
  }
}

// Each lane is a channel, whose pivot follows its mean down the positions.
template <class T>
void channels_last_moments(const Sweep& s, const Tiling& tiling, int64_t first, int64_t last) {
  using W = Wide<T>;
  using V = Vector<W>;
  const int64_t channels = s.shape.channels, positions = s.shape.positions;
  Moments<V> moments[kMaxInterleavedChannels / kLanes<W>];
  for (int64_t index = first; index < last; ++index) {
    const Tile tile = tiling.tile(index);
    const VectorSpan<W> span(tile.channels);
    const T* strip = static_cast<const T*>(s.x) +
                     (tile.sample * positions + tile.position) * channels + tile.channel;
    span.for_each([&](int v, int at, auto lanes) __attribute__((always_inline)) {
      moments[v] = {V{}, load(strip + at, lanes), V{}, V{}};
    });

    const auto add_strip = [&](auto rows) __attribute__((always_inline)) {
      // The strip is read a column at a time, but a later one is fetched in memory's order.
      int64_t ahead = std::max<int64_t>(rows * channels * sizeof(T), kPrefetchBytes);
      span.for_each([&](int v, int at, auto lanes) __attribute__((always_inline)) {
        V sum{}, squares{};
        DYRELU_UNROLL
        for (int i = 0; i < kPositionsPerPivot; ++i, ahead += sizeof(Stored<T>)) {
          if (i >= rows) break;
          if (i * sizeof(Stored<T>) % kCacheLineBytes == 0) prefetch(strip, ahead);
          add_deviation(load(strip + i * channels + at, lanes) - moments[v].pivot, sum, squares);
        }
        moments[v].add(Math<V>::splat(W(rows)), sum, squares);
        moments[v].recentre();
      });
      strip += rows * channels;
    };
    for (int i = 0; i < tile.positions / kPositionsPerPivot; ++i) {
      add_strip(std::integral_constant<int, kPositionsPerPivot>{});
    }
    if (const int rest = tile.positions % kPositionsPerPivot) add_strip(rest);

    Moments<W>* records = s.sums.as<Moments<W>>() + tile.sums_row * channels + tile.channel;
    span.for_each_lane([&](int v, int lane, int c) {
      const Moments<V>& m = moments[v];
      records[c] = {m.count[lane], m.pivot[lane], m.sum[lane], m.squares[lane]};
    });
  }
}

}  // namespace dyrelu::cpu
