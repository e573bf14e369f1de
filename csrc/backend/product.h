// The hyper-function's matrix products, each with the elementwise step that follows it.
#pragma once

#include "backend/partial_sums.h"
#include "math/nonlinearity.h"

namespace dyrelu {

// Element (i, k) is at i * stride + k * depth_stride. One of the two is 1.
struct Factor {
  Array values;
  int64_t stride = 0, depth_stride = 0;
};

// What becomes of each element t of a product. All tables but the bias are (rows, columns).
struct Epilogue {
  Array bias;  // optional
  Nonlinearity nonlinearity = Nonlinearity::kNone;
  Array pre_activation;  // optional: receives t + bias
  // If given, t is the gradient of the nonlinearity's output, and is taken back through it here.
  Array gradient_at;

  bool is_empty() const { return !bias && nonlinearity == Nonlinearity::kNone; }

  // read(table, index) and write(table, index, value) move one V.
  template <class V, class Read, class Write>
  DYRELU_INLINE V apply(V t, int64_t column, int64_t at, Read read, Write write) const {
    if (gradient_at) return hidden_gradient(nonlinearity, read(gradient_at, at), t);
    if (bias) t += read(bias, column);
    if (pre_activation) write(pre_activation, at, t);
    return evaluate(nonlinearity, t);
  }
};

// out[i, j] = epilogue(the sum over k of left[i, k] * right[j, k]). With a depth of 0, `out` holds
// that sum already.
struct Product {
  int64_t rows = 0, columns = 0, depth = 0;
  Factor left, right;  // if right runs along the depth, left does too
  Array out;           // (rows, columns)
  Epilogue epilogue;
  Array left_sums;  // optional, if left.stride is 1: left summed over the depth, a bias's gradient
  // Optional, if both factors run along the depth: the step that has yet to write `left`.
  SumParts left_parts{};
};

// Products that do not depend on one another, and so can share a launch.
struct Products {
  static constexpr int kMax = 3;
  Product items[kMax];
  int count = 0;

  void add(const Product& p) { items[count++] = p; }
  const Product* begin() const { return items; }
  const Product* end() const { return items + count; }
};

}  // namespace dyrelu
