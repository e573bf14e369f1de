// The arguments and results that all ops have in common.
#pragma once

#include <bitset>

#include "ops/norm.h"

namespace dyrelu::ops {

// What an earlier forward gave besides its output.
struct Kept {
  const OptionalTensor &statistics, &saved;
};

struct ForwardCall {
  const Kernels& kernels;
  const Tensor& x;
  const std::optional<Norm>& norm;
  const OptionalTensor& residual;
  // Makes this a replay: one sweep that gives the same output again, and updates nothing. It reads
  // only the norm's options, and only the sizes of a hyper-function's weights.
  const Kept* replay = nullptr;
};

// The output, then what backward needs besides the inputs: the norm's statistics, and the op's own
// tables. Either may be undefined.
using ForwardResult = std::tuple<Tensor, Tensor, Tensor>;

// Gradients go, in order, to x, the op's own tensors and, if there is a norm, these.
enum StageInput { kNormWeight, kNormBias, kResidualInput, kStageInputs };
using Needed = std::bitset<1 + kMaxParameters + kStageInputs>;
using Gradients = std::vector<Tensor>;

struct BackwardCall {
  const Kernels& kernels;
  const Tensor& grad;
  const Tensor& x;
  const std::optional<NormOptions>& norm;
  // Forward's residual, or its output if the activation takes its gradient from that.
  const OptionalTensor& residual;
  const OptionalTensor &statistics, &saved;
  Needed needed;

  bool needs(int own_input) const { return needed[1 + own_input]; }
};

}  // namespace dyrelu::ops
