// DY-ReLU-C's step from scores to attention, and back, in place on a (samples, positions) table.
#pragma once

#include "math/tensors.h"

namespace dyrelu {

// The attention is left above 1 where it comes out so, since backward needs the softmax there too.
// The sweeps clamp it as they read.
struct Softmax {
  int64_t samples = 0, positions = 0;
  Number temperature, peak;  // the attention is peak * softmax(scores / temperature)
  Array values;              // scores become attention; the attention's gradient the scores'
  Array attention;           // given for backward only
};

// One sample. `Row` is a back end's loops over its positions, which pass f(value, attention):
//
//   largest()     the greatest value
//   sum(f)        the total of f
//   replace(f)    writes f over each value
template <class V, class Row>
DYRELU_DEVICE_INLINE void run_softmax(const Softmax& s, const Row& row) {
  const V peak = broadcast<V>(s.peak), rate = bounded(1 / broadcast<V>(s.temperature));
  if (!s.attention) {
    const V top = Math<V>::splat(row.largest());
    const auto weight = [&](V score, V) {
      return Math<V>::exp2((score - top) * rate * constant<V>(kLog2E)).value;
    };
    const V factor = peak / Math<V>::splat(row.sum(weight));
    row.replace([&](V score, V unused) { return weight(score, unused) * factor; });
    return;
  }
  // An attention of exactly 1 has a gradient, or a new layer with a divisor of 1 would never learn.
  const auto unclamped = [](V grad, V attention) { return attention > 1 ? V{} : grad; };
  // A true division, so that a share of 1 is exact and its gradient cancels to 0.
  const V mean = Math<V>::splat(row.sum(
      [&](V grad, V attention) { return unclamped(grad, attention) * (attention / peak); }));
  row.replace(
      [&](V grad, V attention) { return (unclamped(grad, attention) - mean) * attention * rate; });
}

}  // namespace dyrelu
