// Cuts a sweep into the tiles that threads take. The cut depends on the shape alone, so sums come
// out the same for any number of threads.
#pragma once

#include <algorithm>

#include "backend/partial_sums.h"
#include "cpu/tuning.h"

namespace dyrelu::cpu {

struct Tile {
  int64_t sample = 0, channel = 0, position = 0;
  int channels = 0, positions = 0;
  int64_t sums_row = 0, position_sums_row = 0;  // (sample, part) of each kind of sum
};

class Tiling {
 public:
  Tiling(const Shape& shape, bool sums_positions) : shape_(shape) {
    positions_ = even_share(shape.positions,
                            shape.channels_last ? kMaxInterleavedPositions : kMaxPlanarPositions);
    if (shape.channels_last) {
      channels_ = even_share(shape.channels, kMaxInterleavedChannels);
    } else {
      const int64_t rows = kMaxPlanarPositions / positions_;
      channels_ = std::min(
          shape.channels, sums_positions ? std::clamp(rows, kMinSummedRows, kMaxSummedRows) : rows);
    }
    parts = {ceil_div(shape.positions, positions_), ceil_div(shape.channels, channels_)};
  }

  int64_t count() const { return shape_.samples * parts.of_position_sums * parts.of_sums; }

  Tile tile(int64_t index) const {
    const int64_t position_part = index % parts.of_sums, position_sums_row = index / parts.of_sums;
    const int64_t sample = position_sums_row / parts.of_position_sums;
    const int64_t channel = position_sums_row % parts.of_position_sums * channels_;
    const int64_t position = position_part * positions_;
    return {sample,
            channel,
            position,
            int(std::min(channels_, shape_.channels - channel)),
            int(std::min(positions_, shape_.positions - position)),
            sample * parts.of_sums + position_part,
            position_sums_row};
  }

  Parts parts;
  bool outgrows_cache = false;  // whether the outputs are to be written past the caches

 private:
  // The size of equal shares of `total`, none above `limit`, that keep vectors aligned.
  static int64_t even_share(int64_t total, int64_t limit) {
    constexpr int64_t kAlignment = 32;  // a cache line of the narrowest element
    return std::min(total, ceil_div(even_chunk(total, limit), kAlignment) * kAlignment);
  }

  Shape shape_;
  int64_t channels_, positions_;
};

}  // namespace dyrelu::cpu
