// A sweep is one pass over a tensor. This plain struct describes it to either back end.
#pragma once

#include "math/stages.h"

namespace dyrelu {

enum class Pass { kForward, kBackward, kInputGradient };

struct Sweep {
  DType dtype = DType::kFloat32;
  Shape shape;

  // Tensors of `dtype`, laid out as `shape` says. A backward pass that has other outputs may go
  // without `out`.
  const void* x = nullptr;
  const void* grad = nullptr;
  void* out = nullptr;
  int64_t tensor_bytes = 0;  // of each whole tensor, even where this sweep is a slice

  // A stage runs if it has been given its values.
  NormStage norm;
  ResidualStage residual;
  ScaleStage scale;
  Pooling pooling;

  // Outputs. `sums` may be left out.
  Array sums;           // (samples, channels, sums of the pass), over positions
  Array position_sums;  // (samples, positions), over channels

  Parameter parameters[kMaxParameters];

  unsigned stages() const {
    return (norm.statistics.values ? kNorm : 0u) | (residual.values ? kResidual : 0u) |
           (scale.values ? kScale : 0u);
  }

  // Narrows the sweep to these samples. The other two arguments are the widths of the sums' tables.
  void narrow(SampleRange range, int64_t sums_per_channel, int64_t sums_per_position = 1) {
    const int64_t first = range.first, channels = shape.channels, positions = shape.positions;
    shape.samples = range.count;
    if (first == 0) return;
    const auto skip_elements = [&](auto*& tensor) {
      if (tensor) tensor = (char*)tensor + first * channels * positions * element_bytes(dtype);
    };
    const auto skip = [&](Array& table, int64_t width) {
      table = table.advanced(first * width, dtype);
    };
    skip_elements(x);
    skip_elements(grad);
    skip_elements(out);
    skip_elements(residual.values);
    skip_elements(residual.grad);
    norm = {norm.statistics.from_sample(first, dtype), norm.correction.from_sample(first, dtype)};
    for (Parameter& parameter : parameters) skip(parameter.values, parameter.strides.sample);
    skip(scale.values, positions);
    skip(pooling.mean_grad, channels);
    skip(pooling.score_grad, positions);
    skip(sums, channels * sums_per_channel);
    skip(position_sums, positions * sums_per_position);
  }
};

}  // namespace dyrelu
