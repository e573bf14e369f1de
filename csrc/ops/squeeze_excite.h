// Squeeze-and-excitation: one line through the origin, whose slope is the gate.
#pragma once

#include "ops/dynamic.h"

namespace dyrelu::ops {

struct SqueezeExciteOptions {
  std::string activation, gate;

  DynamicSettings settings() const {
    static constexpr double kNoBase = 0;
    return {activation == "silu" ? Nonlinearity::kSiLU : Nonlinearity::kReLU,
            gate == "hard" ? Nonlinearity::kHardSigmoid : Nonlinearity::kSigmoid,
            {&kNoBase, 1},
            {},
            1};
  }
};

inline ForwardResult squeeze_excite_forward(
    const ForwardCall& call, const SqueezeExciteOptions& options, const Tensor& fc1_weight,
    const OptionalTensor& fc1_bias, const Tensor& fc2_weight, const OptionalTensor& fc2_bias) {
  TORCH_CHECK_VALUE(!call.norm, "squeeze-and-excitation takes no norm");
  return Dynamic::forward(call, options.settings(), {fc1_weight, fc1_bias, fc2_weight, fc2_bias},
                          {});
}

inline Gradients squeeze_excite_backward(const BackwardCall& call,
                                         const SqueezeExciteOptions& options,
                                         const Tensor& fc1_weight, const OptionalTensor& fc1_bias,
                                         const Tensor& fc2_weight, const OptionalTensor& fc2_bias) {
  return Dynamic::backward(call, options.settings(), {fc1_weight, fc1_bias, fc2_weight, fc2_bias},
                           {}, Dynamic::kFc2Bias + 1);
}

}  // namespace dyrelu::ops
