// The small network that makes a gate from each sample's pooled channels:
// gate(fc2(activation(fc1(pooled)))).
#pragma once

#include "ops/linear.h"

namespace dyrelu::ops {

struct HyperWeights {
  const Tensor& fc1_weight;
  const OptionalTensor& fc1_bias;
  const Tensor& fc2_weight;
  const OptionalTensor& fc2_bias;
};

class HyperFunction {
 public:
  // Reserves in `saved` what backward needs, the widest first so that they stay aligned.
  HyperFunction(const Context& context, const HyperWeights& weights, Nonlinearity activation,
                Nonlinearity gate_function, Arena& saved)
      : fc1(context, "fc1", weights.fc1_weight, context.shape.channels),
        fc2(context, "fc2", weights.fc2_weight, fc1.outputs),
        gate(saved.reserve(context.shape.samples, fc2.outputs)),
        pooled(saved.reserve(gate.rows, fc1.inputs)),
        hidden_(saved.reserve(gate.rows, fc1.outputs)),
        pre_activation_(
            saved.reserve(gate.rows, activation == Nonlinearity::kReLU ? 0 : fc1.outputs)),
        context_(context),
        activation_(activation),
        gate_function_(gate_function) {}

  Linear fc1, fc2;
  const Table gate, pooled;
  Table logits_grad;  // of fc2's output: the caller writes it before backward()
  Table pooled_grad;

  // `unsummed`, if it has sums, is the step that has yet to write `pooled`.
  void forward(SampleRange range, const SumParts& unsummed) const {
    const Table hidden = hidden_.slice(range);
    Products first, second;
    fc1.forward(first, pooled.slice(range), activation_, pre_activation_.slice(range), hidden,
                unsummed);
    context_.multiply(first);
    fc2.forward(second, hidden, gate_function_, {}, gate.slice(range));
    context_.multiply(second);
  }

  void reserve_gradients(Arena& scratch) {
    logits_grad = scratch.reserve(gate.rows, fc2.outputs);
    hidden_grad_ = scratch.reserve(gate.rows, fc1.outputs);
    pooled_grad = scratch.reserve(gate.rows, fc1.inputs);
  }

  // The caller runs `due`, which then writes `pooled_grad`.
  void backward(Products& due, SampleRange range) const {
    const Table hidden_grad = hidden_grad_.slice(range);
    const Table at = pre_activation_ ? pre_activation_ : hidden_;
    Products first;
    fc2.input_gradient(first, logits_grad.slice(range), hidden_grad, activation_, at.slice(range));
    context_.multiply(first);
    fc1.input_gradient(due, hidden_grad, pooled_grad.slice(range));
  }

  // These two follow backward() on all the samples.
  void fc1_gradients(Products& due, Tensor& weight, Tensor& bias) const {
    fc1.parameter_gradients(due, pooled, hidden_grad_, weight, bias);
  }
  void fc2_gradients(Products& due, Tensor& weight, Tensor& bias) const {
    fc2.parameter_gradients(due, hidden_, logits_grad, weight, bias);
  }

 private:
  const Table hidden_, pre_activation_;  // ReLU's gradient needs only the first
  Table hidden_grad_;                    // of fc1's output
  const Context& context_;
  const Nonlinearity activation_, gate_function_;
};

}  // namespace dyrelu::ops
