// The hyper-function's matrix products, each with the elementwise step that follows it.
#pragma once

#include "math/folds.h"

namespace dyrelu {

enum class Epilogue { kNone, kReLU, kReLUGradient, kSigmoidGate, kHardGate };

// Element (i, k) is at i * stride + k * depth_stride. One of the two is 1.
struct Factor {
  Array values;
  int64_t stride = 0, depth_stride = 0;
};

// out[i, j] = epilogue(addend[i, j] + the sum over k of left[i, k] * right[j, k])
struct Product {
  int64_t rows = 0, columns = 0, depth = 0;
  Factor left, right;  // if right runs along the depth, left does too
  Array addend;        // optional; a stride of 0 makes it a bias
  int64_t addend_stride = 0;
  Epilogue epilogue = Epilogue::kNone;
  Array relu_output;  // (rows, columns), for kReLUGradient
  Array out;          // (rows, columns)
  Array left_sums;  // optional, if left.stride is 1: left summed over the depth, a bias's gradient
  // Optional, if both factors run along the depth: the fold that has yet to write `left`.
  SumParts left_parts{};
};

template <class V>
DYRELU_INLINE V apply_epilogue(Epilogue epilogue, V value, V relu_output) {
  const V* const no_parameters = nullptr;
  if (epilogue == Epilogue::kReLU) return ReLU::value(value, no_parameters);
  if (epilogue == Epilogue::kSigmoidGate) return SigmoidGate::value(value);
  if (epilogue == Epilogue::kHardGate) return HardGate::value(value);
  if (epilogue == Epilogue::kNone) return value;
  return ReLU::gradient<V>(relu_output, value, no_parameters, nullptr);
}

}  // namespace dyrelu
