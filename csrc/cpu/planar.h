// The loop for tensors whose positions are adjacent: vectors run along each (sample, channel) row.
#pragma once

#include <algorithm>

#include "cpu/streams.h"

namespace dyrelu::cpu {

template <class P, class T>
void sweep_planar(const Sweep& s, const Tiling& tiling, int64_t first, int64_t last) {
  using W = Wide<T>;
  using V = Vector<W>;
  constexpr int kParameters = at_least_one(P::kParameters), kSums = at_least_one(P::kSums);
  // `s` is no local copy, or GCC would hoist its constants into registers and spill the sums.
  const Streams<P, T> streams(s, tiling);
  const int64_t channels = s.shape.channels, positions = s.shape.positions;

  for (int64_t index = first; index < last; ++index) {
    const Tile tile = tiling.tile(index);
    const VectorSpan<W> span(tile.positions);
    const int64_t first_position = tile.sample * positions + tile.position;
    V position_sums[P::kSumsPositions ? kMaxPlanarPositions / kLanes<W> : 1];
    if constexpr (P::kSumsPositions) std::fill_n(position_sums, span.vectors(), V{});

    for (int64_t c = tile.channel; c < tile.channel + tile.channels; ++c) {
      V p[kParameters], sums[kSums] = {};
      P::load(s, ChannelReader<V>{tile.sample, c}, p);

      const int64_t row = (tile.sample * channels + c) * positions + tile.position;
      const auto run = [&](int vectors, auto count, int at,
                           V* totals) __attribute__((always_inline)) {
        streams.run(
            vectors, count, row + at, kLanes<W>, row + at, p, sums,
            [&](Array table, int i) {
              return load(table.as<W>() + first_position + at + i * kLanes<W>, count);
            },
            [&](int i, V term) { totals[i] += term; });
      };
      // The tail repeats some elements of the last whole vector. It goes first, so that the sums in
      // those lanes can simply be cleared.
      if (span.has_tail) {
        run(1, span.tail_count, span.tail_start, position_sums + span.whole * P::kSumsPositions);
        DYRELU_UNROLL
        for (int j = 0; j < P::kSums; ++j) sums[j] = span.tail_is_new > 0 ? sums[j] : V{};
      }
      run(span.whole, streams.whole, 0, position_sums);

      if constexpr (P::kSums > 0) {
        P::finish(p, sums);
        if (s.sums) sum_lanes<kSums>(sums, s.sums.as<W>() + (tile.sums_row * channels + c) * kSums);
      }
    }

    if constexpr (P::kSumsPositions) {
      W* out = s.position_sums.as<W>() + tile.position_sums_row * positions + tile.position;
      std::memcpy(out, position_sums, span.whole * sizeof(V));
      if (span.has_tail) {
        store(out + span.tail_start, position_sums[span.whole], span.tail_count);
      }
    }
  }
}

}  // namespace dyrelu::cpu
