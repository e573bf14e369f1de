// Each activation's value and derivative, once, as a functor. V is a CPU vector or a CUDA scalar.
//
//   value(x, p)              the output, given the parameters p
//   gradient(x, g, p, dp)    the input's gradient; adds the parameters' gradients to dp
#pragma once

#include "math/number.h"

namespace dyrelu {

// The base of every functor. Only the first kLearnable parameters have gradients.
template <int kParameterCount = 0, int kLearnableCount = kParameterCount>
struct Activation {
  static constexpr int kParameters = kParameterCount, kLearnable = kLearnableCount;
  // If not 0, the parameters describe lines: this many slopes, then as many intercepts or none.
  static constexpr int kPieces = 0;
  // Whether it is compiled with a norm and a residual before it, and a scale after it.
  static constexpr bool kTakesStages = true;
  // Whether gradient() gives the same for the output as for x, and passes g on exactly or not at
  // all. After a residual, backward then reads the output, which the next layer keeps anyway.
  static constexpr bool kGradientFromOutput = false;
  // Whether it needs more registers on a GPU than the others.
  static constexpr bool kLongFormula = false;
};

struct Identity : Activation<> {
  template <class V>
  static DYRELU_INLINE V value(V x, const V*) {
    return x;
  }
  template <class V>
  static DYRELU_INLINE V gradient(V, V g, const V*, V*) {
    return g;
  }
};

template <class V>
struct Curve {
  V value;
  V slope;
};

// Beyond this a gate's slope is below rounding, so x can be clamped to keep 0 * inf out.
constexpr double kSaturated = 1000;

// The slope of x * gate(x), for a gate that is flat beyond kSaturated.
template <class V>
DYRELU_INLINE V gated_slope(V x, Curve<V> gate) {
  return mul_add(clamp(x, -kSaturated, kSaturated), gate.slope, gate.value);
}

// x * factor, which is 0 if the factor is, even for an infinite x.
template <class V>
DYRELU_INLINE V times(V x, V factor) {
  return factor == 0 ? factor : x * factor;
}

// 1 / (1 + 2^power), and its slope with respect to -power * ln(2).
template <class V>
DYRELU_INLINE Curve<V> logistic_curve(V power) {
  const V value = Math<V>::reciprocal(1 + Math<V>::exp2(power).value);
  return {value, mul_add(-value, value, value)};
}

// tanh and its slope at beta * x, right for any x, infinite or not.
template <class V>
DYRELU_INLINE Curve<V> tanh_curve(V x, V beta) {
  const V z = bounded(x) * (beta * constant<V>(2 * kLog2E));
  const Exponential<V> e = Math<V>::exp2(-Math<V>::abs(z));
  const V r = Math<V>::reciprocal(2 + e.minus_one), gap = 2 * e.value * r;
  // The first form of |tanh| is accurate near 1, where DY-ReLU derives a slope from 1 - |tanh|.
  // The second is accurate near 0.
  const V size = gap < constant<V>(0.5) ? 1 - gap : -e.minus_one * r;
  return {z < 0 ? -size : size, 2 * gap * r};
}

// tanh(softplus(x)) from one exponential e, as n / (n + 2) with n = e * (e + 2).
template <class V>
DYRELU_INLINE Curve<V> tanh_softplus_curve(V x) {
  // At 2^60 the curve is exactly 1, and n does not overflow yet.
  const V e = Math<V>::exp2(Math<V>::at_most(x * constant<V>(kLog2E), constant<V>(60))).value;
  const V n = e * (e + 2), r = Math<V>::reciprocal(n + 2);
  return {n * r, 4 * (mul_add(e, e, e) * r) * r};
}

// x * curve(beta * x), with the curve that Self names.
template <class Self>
struct SelfGated : Activation<1> {
  template <class V>
  static DYRELU_INLINE V value(V x, const V* beta) {
    return times(x, Self::curve(x, *beta).value);
  }
  template <class V>
  static DYRELU_INLINE V gradient(V x, V g, const V* beta, V* dbeta) {
    const Curve<V> gate = Self::curve(x, *beta);
    x = bounded(x);
    const V x_slope = x * gate.slope;
    *dbeta = mul_add(g * x_slope, x, *dbeta);
    return g * mul_add(*beta, x_slope, gate.value);
  }
};

struct Swish : SelfGated<Swish> {
  template <class V>
  static DYRELU_INLINE Curve<V> curve(V x, V beta) {
    return logistic_curve(times(x, beta * constant<V>(-kLog2E)));
  }
};

// Swish with a fixed beta of 1, which spares a quarter of the arithmetic.
struct SiLU : Activation<> {
  template <class V>
  static DYRELU_INLINE V value(V x, const V*) {
    return Math<V>::at_least(x, constant<V>(-kSaturated)) * curve(x).value;
  }
  template <class V>
  static DYRELU_INLINE V gradient(V x, V g, const V*, V*) {
    return g * gated_slope(x, curve(x));
  }
  template <class V>
  static DYRELU_INLINE Curve<V> curve(V x) {
    return logistic_curve(x * constant<V>(-kLog2E));
  }
};

struct LiSHT : SelfGated<LiSHT> {
  static constexpr bool kLongFormula = true;
  template <class V>
  static DYRELU_INLINE Curve<V> curve(V x, V beta) {
    return tanh_curve(x, beta);
  }
};

struct Mish : Activation<> {
  template <class V>
  static DYRELU_INLINE V value(V x, const V*) {
    return times(x, tanh_softplus_curve(x).value);
  }
  template <class V>
  static DYRELU_INLINE V gradient(V x, V g, const V*, V*) {
    return g * gated_slope(x, tanh_softplus_curve(x));
  }
};

struct HardSigmoid : Activation<> {
  template <class V>
  static DYRELU_INLINE V value(V x, const V*) {
    return (clamp(x, -3, 3) + 3) * constant<V>(1.0 / 6);
  }
  template <class V>
  static DYRELU_INLINE V gradient(V x, V g, const V*, V*) {
    const V slope = mul_add(x, V{}, constant<V>(1.0 / 6));  // NaN if x is
    return Math<V>::abs(x) >= 3 ? V{} : g * slope;
  }
};

struct HardSwish : Activation<> {
  template <class V>
  static DYRELU_INLINE V value(V x, const V* p) {
    return Math<V>::at_least(x, constant<V>(-3)) * HardSigmoid::value(x, p);
  }
  template <class V>
  static DYRELU_INLINE V gradient(V x, V g, const V*, V*) {
    const V inside = g * mul_add(x, constant<V>(1.0 / 3), constant<V>(0.5));
    return x <= -3 ? V{} : (x >= 3 ? g : inside);
  }
};

struct LeakyReLU : Activation<1> {
  template <class V>
  static DYRELU_INLINE V value(V x, const V* slope) {
    return x > 0 ? x : *slope * x;
  }
  template <class V>
  static DYRELU_INLINE V gradient(V x, V g, const V* slope, V* dslope) {
    *dslope = x > 0 ? *dslope : mul_add(g, x, *dslope);
    return x > 0 ? g : *slope * g;
  }
};

struct ReLU : Activation<> {
  static constexpr bool kGradientFromOutput = true;

  template <class V>
  static DYRELU_INLINE V value(V x, const V*) {
    return Math<V>::at_least(x, V{});
  }
  template <class V>
  static DYRELU_INLINE V gradient(V x, V g, const V*, V*) {
    return x <= 0 ? V{} : g;
  }
};

// A clamp between two constants.
struct HardTanh : Activation<2, 0> {
  template <class V>
  static DYRELU_INLINE V value(V x, const V* bounds) {
    return Math<V>::at_most(Math<V>::at_least(x, bounds[0]), bounds[1]);
  }
  template <class V>
  static DYRELU_INLINE V gradient(V x, V g, const V* bounds, V*) {
    return ((x <= bounds[0]) | (x >= bounds[1])) ? V{} : g;
  }
};

// The same with no parameters, as the base of a dynamic form.
struct ReLU6 : Activation<> {
  template <class V>
  static DYRELU_INLINE V value(V x, const V*) {
    const V bounds[] = {V{}, constant<V>(6)};
    return HardTanh::value(x, bounds);
  }
  template <class V>
  static DYRELU_INLINE V gradient(V x, V g, const V*, V* unused) {
    const V bounds[] = {V{}, constant<V>(6)};
    return HardTanh::gradient(x, g, bounds, unused);
  }
};

// The largest of K lines. The parameters are K slopes, then K intercepts.
template <int K>
struct MaxAffine : Activation<2 * K> {
  static constexpr int kPieces = K;

  // A later line takes the lead if it is greater, or if it is the first NaN.
  template <class V>
  static DYRELU_INLINE auto beats(V line, V best) {
    return (!(line <= best)) & (best == best);
  }

  template <class V>
  static DYRELU_INLINE V value(V x, const V* p) {
    V best = mul_add(p[0], x, p[K]);
    DYRELU_UNROLL
    for (int k = 1; k < K; ++k) {
      const V line = mul_add(p[k], x, p[K + k]);
      best = beats(line, best) ? line : best;
    }
    return best;
  }

  template <class V>
  static DYRELU_INLINE V gradient(V x, V g, const V* p, V* dp) {
    return gradient(x, g, p, dp, x);
  }

  // Sums g * `factor` for the winner's slope, and g for its intercept.
  template <class V>
  static DYRELU_INLINE V gradient(V x, V g, const V* p, V* dp, V factor) {
    V best = mul_add(p[0], x, p[K]), slope = p[0];
    decltype(beats(x, x)) leads[K];
    DYRELU_UNROLL
    for (int k = 1; k < K; ++k) {
      const V line = mul_add(p[k], x, p[K + k]);
      leads[k] = beats(line, best);
      best = leads[k] ? line : best;
      slope = leads[k] ? p[k] : slope;
    }
    // The winner is the last line that took the lead.
    V unclaimed = g;
    DYRELU_UNROLL
    for (int k = K - 1; k >= 0; --k) {
      V claimed = unclaimed;
      if (k > 0) {
        claimed = leads[k] ? unclaimed : V{};
        unclaimed = leads[k] ? V{} : unclaimed;
      }
      dp[k] = mul_add(claimed, factor, dp[k]);
      dp[K + k] += claimed;
    }
    return g * slope;
  }
};

// l2 + Base(l1 - l2) for two lines, with MaxAffine<2>'s parameters. Base has none of its own.
template <class Base>
struct DynamicForm : Activation<4> {
  static_assert(Base::kParameters == 0);
  static constexpr int kPieces = 2;
  static constexpr bool kLongFormula = true;

  // l1 - l2 as one line, whose terms the compiler moves out of the loop.
  template <class V>
  static DYRELU_INLINE V gap(V x, const V* p) {
    return mul_add(p[0] - p[1], x, p[2] - p[3]);
  }

  template <class V>
  static DYRELU_INLINE V value(V x, const V* p) {
    return mul_add(p[1], x, p[3]) + Base::value(gap(x, p), p);
  }

  template <class V>
  static DYRELU_INLINE V gradient(V x, V g, const V* p, V* dp) {
    return gradient(x, g, p, dp, x);
  }

  // As in MaxAffine, but the two lines share g.
  template <class V>
  static DYRELU_INLINE V gradient(V x, V g, const V* p, V* dp, V factor) {
    const V first = Base::gradient(gap(x, p), g, p, dp), second = g - first;
    dp[0] = mul_add(first, factor, dp[0]);
    dp[1] = mul_add(second, factor, dp[1]);
    dp[2] += first;
    dp[3] += second;
    return mul_add(first, p[0] - p[1], g * p[1]);
  }
};

// x times a gain that a hyper-function computes: squeeze-and-excitation's single piece.
struct Gain : Activation<1> {
  static constexpr int kPieces = 1;
  static constexpr bool kTakesStages = false;

  template <class V>
  static DYRELU_INLINE V value(V x, const V* gain) {
    return x * *gain;
  }
  template <class V>
  static DYRELU_INLINE V gradient(V x, V g, const V* gain, V* dgain) {
    *dgain = mul_add(g, x, *dgain);
    return g * *gain;
  }
};

}  // namespace dyrelu
