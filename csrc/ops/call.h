// The arguments and results that all ops have in common.
#pragma once

#include <bitset>

#include "ops/norm.h"

namespace dyrelu::ops {

struct ForwardCall {
  const Kernels& kernels;
  const Tensor& x;
  const std::optional<Norm>& norm;
  const OptionalTensor& residual;
};

// The output, then what backward needs besides the inputs: the norm's statistics, and the op's own
// tables. Either may be undefined.
using ForwardResult = std::tuple<Tensor, Tensor, Tensor>;

// The order of the inputs, for their gradients. The op's own tensors come last.
enum Input { kX, kResidualInput, kNormWeight, kNormBias, kFirstOwnInput };
using Needed = std::bitset<kFirstOwnInput + kMaxParameters>;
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

  bool needs(int own_input) const { return needed[kFirstOwnInput + own_input]; }
};

}  // namespace dyrelu::ops
