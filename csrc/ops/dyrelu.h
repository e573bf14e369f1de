// DY-ReLU-A, B and C. The shape of fc2 tells A from B, and C has attention.
#pragma once

#include "ops/dynamic.h"

namespace dyrelu::ops {

struct DyReLUOptions {
  std::string gate;
  c10::SmallVector<double, 8> init_slopes, init_intercepts;
  double lambda_a, lambda_b, temperature, divisor;

  DynamicSettings settings() const {
    return {Nonlinearity::kReLU,
            gate == "hard" ? Nonlinearity::kCentredHardSigmoid : Nonlinearity::kCentredSigmoid,
            init_slopes,
            init_intercepts,
            lambda_a,
            lambda_b,
            temperature,
            divisor};
  }
};

inline ForwardResult dyrelu_forward(const ForwardCall& call, const DyReLUOptions& options,
                                    const Tensor& fc1_weight, const Tensor& fc1_bias,
                                    const Tensor& fc2_weight, const Tensor& fc2_bias,
                                    const OptionalTensor& attention_weight) {
  return Dynamic::forward(call, options.settings(), {fc1_weight, fc1_bias, fc2_weight, fc2_bias},
                          attention_weight);
}

inline Gradients dyrelu_backward(const BackwardCall& call, const DyReLUOptions& options,
                                 const Tensor& fc1_weight, const Tensor& fc1_bias,
                                 const Tensor& fc2_weight, const Tensor& fc2_bias,
                                 const OptionalTensor& attention_weight) {
  return Dynamic::backward(call, options.settings(), {fc1_weight, fc1_bias, fc2_weight, fc2_bias},
                           attention_weight, Dynamic::kAttentionWeight + 1);
}

}  // namespace dyrelu::ops
