// The reduction that takes the gradient of the lines back through the hyper-function's gate.
#pragma once

#include "backend/reduction.h"
#include "math/nonlinearity.h"

namespace dyrelu {

// A group is the lines of one channel of one sample, or of a whole sample in DY-ReLU-A. Its gate
// has `pieces` slopes, then as many intercepts or none.
struct GateGradient {
  Extent extent;  // (1, groups)
  Nonlinearity gate;
  int pieces;
  bool has_intercepts;
  Number slope_scale, intercept_scale;
  Array sums;  // the Backward pass's: `compiled_pieces` slopes, then the intercepts
  int64_t sums_per_group;
  int compiled_pieces;
  Array values, grad;  // of the gate: its output, and its input's gradient

  template <class W, class Team>
  DYRELU_DEVICE_INLINE void run(int64_t, int64_t group, const Team& team) const {
    if (!team.leads()) return;
    const int64_t first = group * pieces * (1 + has_intercepts);
    const W* totals = sums.as<W>() + group * sums_per_group;
    const auto write = [&](int64_t at, W total, const Number& scale) {
      grad.as<W>()[at] = total * scale.as<W>() * gate_slope(gate, values.as<W>()[at]);
    };
    for (int k = 0; k < pieces; ++k) {
      write(first + k, totals[k], slope_scale);
      if (has_intercepts) write(first + pieces + k, totals[compiled_pieces + k], intercept_scale);
    }
  }
};

}  // namespace dyrelu
