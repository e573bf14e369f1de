// The reduction that takes the gradient of the lines back through the hyper-function's gate.
#pragma once

#include "backend/reduction.h"
#include "math/nonlinearity.h"

namespace dyrelu {

// A group is the lines of one channel of one sample, or of a whole sample in DY-ReLU-A. Its gate
// has `pieces` slopes, then as many intercepts or none.
struct GateGradient {
  Extent extent;  // (samples, groups), and the parts in which each sum comes
  Nonlinearity gate;
  int pieces;
  bool has_intercepts;
  Number slope_scale, intercept_scale;
  Array sums;  // the Backward pass's: `compiled_pieces` slopes, then the intercepts
  int64_t sums_per_group;
  int compiled_pieces;
  Array values, grad;  // of the gate: its output, and its input's gradient

  template <class W, class Team>
  DYRELU_DEVICE_INLINE void run(int64_t sample, int64_t group, const Team& team) const {
    const int64_t first = (sample * extent.inner + group) * pieces * (1 + has_intercepts);
    const int64_t part_stride = extent.inner * sums_per_group;
    const W* own = sums.as<W>() + sample * extent.terms * part_stride + group * sums_per_group;
    const int intercepts_at = has_intercepts ? compiled_pieces : 0;
    const auto write = [&](int64_t at, W total, const Number& scale) {
      grad.as<W>()[at] = total * scale.as<W>() * gate_slope(gate, values.as<W>()[at]);
    };
    for (int k = 0; k < pieces; ++k) {
      W slope = own[k], intercept = own[intercepts_at + k];
      if (extent.terms > 1) {
        const auto total = team.template sum<2>(extent.terms, [&](int64_t part, double* totals) {
          totals[0] += own[part * part_stride + k];
          totals[1] += own[part * part_stride + intercepts_at + k];
        });
        slope = W(total[0]), intercept = W(total[1]);
      }
      if (!team.leads()) continue;
      write(first + k, slope, slope_scale);
      if (has_intercepts) write(first + pieces + k, intercept, intercept_scale);
    }
  }
};

}  // namespace dyrelu
