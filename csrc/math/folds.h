// The small steps between sweeps. A fold has (outer, inner) outputs, each a sum in float64 over
// `terms`:
//
//   add(o, i, t, totals)     adds term t to the kTotals totals of output (o, i)
//   finish(o, i, totals)     writes that output
#pragma once

#include <variant>

#include "math/activations.h"
#include "math/sweep.h"

namespace dyrelu {

struct FoldExtent {
  int64_t outer = 1, inner = 1, terms = 0;
};

// parts (outer, terms, inner, width) -> sums (outer, inner), from column 0 of `width`.
struct SumParts {
  static constexpr int kTotals = 1;
  FoldExtent extent;
  int64_t width;
  Array parts, sums;

  template <class W>
  DYRELU_INLINE void add(int64_t o, int64_t i, int64_t t, double* totals) const {
    totals[0] += parts.as<W>()[((o * extent.terms + t) * extent.inner + i) * width];
  }
  template <class W>
  DYRELU_INLINE void finish(int64_t o, int64_t i, const double* totals) const {
    sums.as<W>()[o * extent.inner + i] = W(totals[0]);
  }
};

struct WithoutTerms {
  static constexpr int kTotals = 1;
  template <class W>
  DYRELU_INLINE void add(int64_t, int64_t, int64_t, double*) const {}
};

// For each channel, a value near its mean: the median of three elements, which one outlier such as
// a padded corner cannot move.
struct ChoosePivot : WithoutTerms {
  FoldExtent extent;
  Shape shape;
  DType dtype;
  const void* x;
  Array pivot;

  template <class W>
  DYRELU_INLINE void finish(int64_t, int64_t c, const double*) const {
    const W a = element<W>(c, 0.211), b = element<W>(c, 0.537), d = element<W>(c, 0.859);
    const W low = a < b ? a : b, high = a < b ? b : a;
    pivot.as<W>()[c] = d < low ? low : (d > high ? high : d);
  }

  template <class W>
  DYRELU_INLINE W element(int64_t c, double fraction) const {
    const auto n = int64_t(shape.samples * fraction), s = int64_t(shape.positions * fraction);
    const int64_t at = shape.channels_last ? (n * shape.positions + s) * shape.channels + c
                                           : (n * shape.channels + c) * shape.positions + s;
    // The condition keeps the look-up of widen() until a back end has defined it.
    using F16 = std::conditional_t<sizeof(W) == 4, Float16, W>;
    using BF16 = std::conditional_t<sizeof(W) == 4, BFloat16, W>;
    if (dtype == DType::kFloat16) return widen(static_cast<const F16*>(x)[at]);
    if (dtype == DType::kBFloat16) return widen(static_cast<const BF16*>(x)[at]);
    return static_cast<const W*>(x)[at];
  }
};

// BatchNorm's table, from moments (samples, channels, 2) about `pivot` if there are any, and
// otherwise from the running statistics.
struct NormStatistics {
  static constexpr int kTotals = 2;
  FoldExtent extent;
  Array moments, pivot, weight, bias, running_mean, running_var, statistics;
  double count, momentum, eps;

  template <class W>
  DYRELU_INLINE void add(int64_t, int64_t c, int64_t n, double* totals) const {
    const W* pair = moments.as<W>() + (n * extent.inner + c) * 2;
    totals[0] += pair[0];
    totals[1] += pair[1];
  }

  template <class W>
  DYRELU_INLINE void finish(int64_t, int64_t c, const double* totals) const {
    double mean, variance;
    if (moments) {
      const double shift = totals[0] / count;
      mean = pivot.as<W>()[c] + shift;
      variance = Math<double>::at_least(totals[1] / count - shift * shift, 0);
      if (running_mean) {
        blend(running_mean.as<W>()[c], mean);
        blend(running_var.as<W>()[c], variance * count / (count - 1));
      }
    } else {
      mean = running_mean.as<W>()[c];
      variance = running_var.as<W>()[c];
    }
    const double inverse_std = 1 / ::sqrt(variance + eps), residual = mean - W(mean);
    const double scale = weight ? weight.as<W>()[c] * inverse_std : inverse_std;
    W* column = statistics.as<W>() + c;
    column[kMean * extent.inner] = W(mean);
    column[kVariance * extent.inner] = W(variance);
    column[kScale * extent.inner] = W(scale);
    column[kOffset * extent.inner] = W((bias ? bias.as<W>()[c] : 0) - residual * scale);
    column[kInverseStd * extent.inner] = W(inverse_std);
    column[kResidual * extent.inner] = W(residual);
  }

  template <class W>
  DYRELU_INLINE void blend(W& running, double batch) const {
    running = W((1 - momentum) * running + momentum * batch);
  }
};

// Each (sample, channel)'s mean of x - mean, and of the normalised x, from the moments.
struct PoolNormalised : WithoutTerms {
  FoldExtent extent;
  Array moments, pivot, statistics, centred, pooled;
  double per_position;

  template <class W>
  DYRELU_INLINE void finish(int64_t n, int64_t c, const double*) const {
    const int64_t at = n * extent.inner + c;
    const W* column = statistics.as<W>() + c;
    const double shift = double(pivot.as<W>()[c]) - column[kMean * extent.inner];
    const double mean = moments.as<W>()[at * 2] * per_position + shift;
    centred.as<W>()[at] = W(mean);
    pooled.as<W>()[at] = W(mean * column[kScale * extent.inner] + column[kOffset * extent.inner]);
  }
};

// BatchNorm's gradients, from the last two of the Backward pass's sums and, under DY-ReLU, the
// pool's gradient. With a `count` of 0 the statistics were constants, and need no correction.
struct NormGradient {
  static constexpr int kTotals = 2;
  FoldExtent extent;
  int64_t sums_per_channel;
  Array sums, pooled_grad, centred, statistics, weight_grad, bias_grad, correction;
  double count;

  template <class W>
  DYRELU_INLINE void add(int64_t, int64_t c, int64_t n, double* totals) const {
    const int64_t at = n * extent.inner + c;
    const W* pair = sums.as<W>() + (at + 1) * sums_per_channel - 2;
    totals[0] += pair[0];
    totals[1] += pair[1];
    if (pooled_grad) {
      const double grad = pooled_grad.as<W>()[at];
      totals[0] += grad;
      totals[1] += grad * centred.as<W>()[at];
    }
  }

  template <class W>
  DYRELU_INLINE void finish(int64_t, int64_t c, const double* totals) const {
    const double inverse_std = statistics.as<W>()[kInverseStd * extent.inner + c];
    const double residual = statistics.as<W>()[kResidual * extent.inner + c];
    const double dbias = totals[0], dweight = (totals[1] - residual * dbias) * inverse_std;
    weight_grad.as<W>()[c] = W(dweight);
    bias_grad.as<W>()[c] = W(dbias);
    const double factor = count > 0 ? -dweight * inverse_std / count : 0;
    correction.as<W>()[c] = W(count > 0 ? -dbias / count - factor * residual : 0);
    correction.as<W>()[extent.inner + c] = W(factor);
  }
};

// The gradient of the hyper-function's output, (groups, 2K), from each group's Backward sums.
struct GateGradient : WithoutTerms {
  FoldExtent extent;
  int64_t sums_per_group;
  int pieces, room;  // the sums have room for `room` slopes before the intercepts
  Array sums, gate, grad;
  Number slope_scale, intercept_scale;
  bool hard;

  template <class W>
  DYRELU_INLINE void finish(int64_t, int64_t group, const double*) const {
    const W *totals = sums.as<W>() + group * sums_per_group,
            *values = gate.as<W>() + group * 2 * pieces;
    W* out = grad.as<W>() + group * 2 * pieces;
    const auto slope = [&](int i) {
      return hard ? HardGate::slope_at(values[i]) : SigmoidGate::slope_at(values[i]);
    };
    for (int k = 0; k < pieces; ++k) {
      out[k] = totals[k] * slope_scale.as<W>() * slope(k);
      out[pieces + k] = totals[room + k] * intercept_scale.as<W>() * slope(pieces + k);
    }
  }
};

using Fold =
    std::variant<SumParts, ChoosePivot, NormStatistics, PoolNormalised, NormGradient, GateGradient>;

// Calls visit(step, W{}) with the fold's own type and the type of its tables.
template <class Visitor>
void visit_fold(const Fold& fold, DType dtype, Visitor visit) {
  std::visit([&](const auto& step) { visit_wide(dtype, [&](auto wide) { visit(step, wide); }); },
             fold);
}

}  // namespace dyrelu
