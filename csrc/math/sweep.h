// A sweep is one pass over a tensor. This plain struct describes it to either back end.
#pragma once

#include "math/number.h"

namespace dyrelu {

constexpr int kMaxPieces = 8;

// A dense tensor seen as (samples, channels, positions).
struct Shape {
  int64_t samples = 0, channels = 0, positions = 0;
  bool channels_last = false;

  DYRELU_INLINE int64_t elements() const { return samples * channels * positions; }
};

// A pointer to Wide<T> numbers, where T is the sweep's element type.
struct Array {
  void* data = nullptr;

  template <class W>
  DYRELU_INLINE W* as() const {
    return static_cast<W*>(data);
  }
  DYRELU_INLINE explicit operator bool() const { return data != nullptr; }
};

// Parameters by (sample, channel, piece). A stride of 0 broadcasts.
struct Table {
  Array values;
  int64_t sample_stride = 0, channel_stride = 0;

  DYRELU_INLINE int64_t row(int64_t n, int64_t c) const {
    return n * sample_stride + c * channel_stride;
  }
};

// The rows of BatchNorm's (kStatisticRows, channels) table. The normalised value is
// (x - mean) * scale + offset. `residual` is what rounding took from the mean; `offset` includes
// it.
enum StatisticRow { kMean, kVariance, kScale, kOffset, kInverseStd, kResidual, kStatisticRows };

enum class Pass { kPool, kMoments, kForward, kBackward, kInputGradient };
enum class Fusion { kNone, kNorm, kAttention };

struct Sweep {
  Pass pass = Pass::kForward;
  Fusion fusion = Fusion::kNone;
  int activation = 0;  // an index into Activations
  DType dtype = DType::kFloat32;
  Shape shape;

  // Tensors of `dtype`, all laid out as `shape` says. A backward pass may go without `out`.
  const void* x = nullptr;
  const void* grad = nullptr;
  void* out = nullptr;
  int64_t tensor_bytes = 0;     // of each, even where this sweep is a slice
  bool outgrows_cache = false;  // set by the back end: `out` would not stay there for its reader

  // A one-parameter activation reads `slopes`, or `constant` if there are none. MaxAffine's
  // coefficients are base + scale * entry, so that it can read DY-ReLU's gate directly.
  Table slopes, intercepts;
  Number constant;
  int pieces = 0;
  Number slope_base[kMaxPieces], intercept_base[kMaxPieces], slope_scale = 1, intercept_scale = 1;

  Array statistics;                   // (kStatisticRows, channels)
  Array norm_correction;              // (2, channels): what batch statistics add to the gradient
  Array pivot;                        // (channels): the point about which moments are taken
  Array pooled_grad;                  // (samples, channels)
  Number per_position;                // 1 / positions
  Array attention_weight;             // (channels)
  Array attention;                    // (samples, positions)
  Number attention_limit = INFINITY;  // where `attention` is clamped as it is read
  Array score_grad;                   // (samples, positions)

  // Outputs; those left out are not written.
  Array sums;           // (samples, channels, sums of the pass), over positions
  Array position_sums;  // (samples, positions), over channels
};

constexpr int64_t element_bytes(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : (dtype == DType::kFloat32 ? 4 : 2);
}
constexpr int64_t wide_bytes(DType dtype) { return dtype == DType::kFloat64 ? 8 : 4; }

// The part of a sweep that covers `count` samples from `first`.
inline Sweep slice_samples(Sweep s, int64_t first, int64_t count, int64_t sums_per_channel,
                           int64_t position_parts = 1) {
  const auto advance = [first](auto*& pointer, int64_t bytes_per_sample) {
    if (pointer) pointer = (char*)pointer + first * bytes_per_sample;
  };
  const int64_t channels = s.shape.channels, positions = s.shape.positions;
  const int64_t sample = channels * positions * element_bytes(s.dtype), wide = wide_bytes(s.dtype);
  advance(s.x, sample);
  advance(s.grad, sample);
  advance(s.out, sample);
  advance(s.slopes.values.data, s.slopes.sample_stride * wide);
  advance(s.intercepts.values.data, s.intercepts.sample_stride * wide);
  advance(s.pooled_grad.data, channels * wide);
  advance(s.attention.data, positions * wide);
  advance(s.score_grad.data, positions * wide);
  advance(s.sums.data, channels * sums_per_channel * wide);
  advance(s.position_sums.data, positions * position_parts * wide);
  s.shape.samples = count;
  return s;
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The length of the fewest equal runs, none above `limit`, that cover `total`.
constexpr int64_t even_run(int64_t total, int64_t limit) {
  return ceil_div(total, ceil_div(total, limit));
}

}  // namespace dyrelu
