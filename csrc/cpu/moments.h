// The loops that take a norm's moments: one record for each channel of each tile.
#pragma once

#include "cpu/memory.h"
#include "cpu/tiling.h"
#include "math/moments.h"

namespace dyrelu::cpu {

// A vector whose lanes add up to about the row's mean. A short row has so little rounding error to
// multiply that the mean of its first quarter will do.
template <class T, class W = Wide<T>>
DYRELU_INLINE Vector<W> rough_mean(const T* row, const VectorSpan<W>& span) {
  const int vectors = span.whole <= kShortRowVectors ? span.whole / 4 + 1 : span.whole;
  const Vector<W> first = load(row, span.tail_count);
  const auto deviation = [&](int v) { return load(row + v * kLanes<W>, AllLanes{}) - first; };
  Vector<W> deviations = vectors % 2 ? Vector<W>{} : deviation(1);
  for (int v = 2 - vectors % 2; v < vectors; v += 2) deviations += deviation(v) + deviation(v + 1);
  return mul_add(deviations, Math<Vector<W>>::splat(1 / W(vectors)), first) *
         (1 / W(span.tail_count));
}

// Two passes over a few rows, which fit in L1: for their means, and for the moments about those.
// The rows share the shuffles that add up the lanes, which take most of a short row's time.
template <int kRows, class T, class W = Wide<T>>
DYRELU_INLINE void moments_of_rows(const T* rows, int64_t stride, int length,
                                   const VectorSpan<W>& span, Moments<W>* records) {
  using V = Vector<W>;
  const int64_t ahead = std::max<int64_t>(kRows * length * sizeof(T), kPrefetchBytes);
  V means[kRows], totals[2 * kRows];
  W pivots[kRows], sums[2 * kRows];
  DYRELU_UNROLL
  for (int r = 0; r < kRows; ++r) means[r] = rough_mean(rows + r * stride, span);
  sum_lanes<kRows>(means, pivots);

  DYRELU_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const T* at = rows + r * stride;
    const V pivot = Math<V>::splat(pivots[r]);
    V sum[2] = {}, squares[2] = {};  // two chains of additions
    const auto take = [&](int chain) __attribute__((always_inline)) {
      prefetch(at, ahead);
      add_deviation(load(at, AllLanes{}) - pivot, sum[chain], squares[chain]);
      at += kLanes<W>;
    };
    if (span.has_tail) {
      const V deviation = load(at + span.tail_start, span.tail_count) - pivot;
      sum[1] = span.tail_is_new > 0 ? deviation : V{};
      squares[1] = sum[1] * sum[1];
    }
    for (int left = span.whole; left > 1; left -= 2) take(0), take(1);
    if (span.whole % 2) take(0);
    totals[2 * r] = sum[0] + sum[1], totals[2 * r + 1] = squares[0] + squares[1];
  }
  sum_lanes<2 * kRows>(totals, sums);
  DYRELU_UNROLL
  for (int r = 0; r < kRows; ++r) records[r] = {W(length), pivots[r], sums[2 * r], sums[2 * r + 1]};
}

template <class T>
void planar_moments(const Sweep& s, const Tiling& tiling, int64_t first, int64_t last) {
  using W = Wide<T>;
  const int64_t channels = s.shape.channels, positions = s.shape.positions;
  for (int64_t index = first; index < last; ++index) {
    const Tile tile = tiling.tile(index);
    const VectorSpan<W> span(tile.positions);
    const T* rows = static_cast<const T*>(s.x) +
                    (tile.sample * channels + tile.channel) * positions + tile.position;
    Moments<W>* records = s.sums.as<Moments<W>>() + tile.sums_row * channels + tile.channel;
    int c = 0;
    for (; c + kRowsPerShuffle <= tile.channels; c += kRowsPerShuffle) {
      moments_of_rows<kRowsPerShuffle>(rows + c * positions, positions, tile.positions, span,
                                       records + c);
    }
    for (; c < tile.channels; ++c) {
      moments_of_rows<1>(rows + c * positions, positions, tile.positions, span, records + c);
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
