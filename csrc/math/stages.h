// The stages of a fused op, y = scale * activation(norm(x) + residual), and what each one reads.
#pragma once

#include "math/tensors.h"

namespace dyrelu {

// Flags for the optional stages. backend/dispatch.h lists the combinations that are compiled.
enum Stage : unsigned { kNorm = 1, kResidual = 2, kScale = 4 };

// The planes of a norm's statistics. The normalised value is (x - mean) * gain + offset.
enum Statistic {
  kMean,
  kGain,
  kOffset,
  kInverseStd,
  kMeanError,  // what rounding took from the mean; the offset makes up for it
  kCount,      // of the elements behind the statistics, or 0 if they are constants
  kStatistics
};

// What statistics that depend on x add to its gradient: shift + factor * (x - mean).
enum Correction { kShift, kFactor, kCorrections };

struct NormStage {
  Planes statistics, correction;
};

struct ResidualStage {
  // In backward, the op's output stands here for an activation with kGradientFromOutput.
  const void* values = nullptr;
  void* grad = nullptr;  // optional
};

// One parameter of the activation: base + scale * values[n, c], or base if there are no values.
// The affine form lets a kernel read DY-ReLU's lines straight from the gate.
struct Parameter {
  Array values;
  Strides strides;
  Number base, scale = 1;
};

constexpr int kMaxParameters = 16;

// A factor for each (sample, position), such as DY-ReLU-C's attention.
struct ScaleStage {
  Array values;             // (samples, positions)
  Number limit = INFINITY;  // where they are clamped as they are read

  template <class V>
  DYRELU_INLINE V limited(V value) const {
    return Math<V>::at_most(value, broadcast<V>(limit));
  }
};

// The hyper-function's view of x: its mean over positions and, for attention, a score for each
// position. Backward adds their gradients to x's.
struct Pooling {
  Number per_position;  // 1 / positions
  Array mean_grad;      // (samples, channels); optional
  Array score_weight;   // (channels)
  Array score_grad;     // (samples, positions)
};

}  // namespace dyrelu
