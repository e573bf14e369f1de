// What follows each linear layer of a hyper-function: a hidden activation, or a gate.
#pragma once

#include "math/activations.h"

namespace dyrelu {

enum class Nonlinearity {
  kNone,
  kReLU,
  kSiLU,
  // Gates from 0 to 1, as in squeeze-and-excitation.
  kSigmoid,
  kHardSigmoid,
  // The same two from -1 to 1, as in DY-ReLU.
  kCentredSigmoid,
  kCentredHardSigmoid,
};

template <class V>
DYRELU_INLINE V evaluate(Nonlinearity f, V t) {
  const V* const no_parameters = nullptr;
  switch (f) {
    case Nonlinearity::kReLU:
      return ReLU::value(t, no_parameters);
    case Nonlinearity::kSiLU:
      return SiLU::value(t, no_parameters);
    case Nonlinearity::kSigmoid:
      return SiLU::curve(t).value;
    case Nonlinearity::kHardSigmoid:
      return (clamp(t, -3, 3) + 3) / 6;  // a division, so that the top is exactly 1
    case Nonlinearity::kCentredSigmoid:
      return tanh_curve(t, constant<V>(0.5)).value;
    case Nonlinearity::kCentredHardSigmoid:
      return clamp(t / 3, -1, 1);
    default:
      return t;
  }
}

// The gradient of a hidden activation's input t. For ReLU, its output serves as well as t.
template <class V>
DYRELU_INLINE V hidden_gradient(Nonlinearity f, V t, V grad) {
  return f == Nonlinearity::kSiLU ? SiLU::gradient<V>(t, grad, nullptr, nullptr)
                                  : ReLU::gradient<V>(t, grad, nullptr, nullptr);
}

// A gate's slope follows from its value, so backward need not keep its input.
template <class W>
DYRELU_INLINE W gate_slope(Nonlinearity f, W value) {
  if (f == Nonlinearity::kCentredSigmoid) return (1 - value) * (1 + value) / 2;
  if (f == Nonlinearity::kSigmoid) return (1 - value) * value;
  if (f == Nonlinearity::kHardSigmoid) return value <= 0 || value >= 1 ? W(0) : W(1.0 / 6);
  return Math<W>::abs(value) >= 1 ? W(0) : W(1.0 / 3);
}

}  // namespace dyrelu
