// Each activation's value and derivative, once. V is a CPU vector or a CUDA scalar.
//
//   value(x, p)              the output, given kParameters parameters p
//   gradient(x, g, p, dp)    the input's gradient; adds the parameters' gradients to dp
#pragma once

#include "math/number.h"

namespace dyrelu {

struct Activation {
  static constexpr int kParameters = 0;
  static constexpr int kPieces = 0;
  static constexpr bool kOnlyAfterNorm = false;  // torch's own op serves when it stands alone
  static constexpr bool kLongFormula = false;    // needs more registers on a GPU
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

// Taken at beta * x, and right for any x, infinite or not.
template <class V>
DYRELU_INLINE Curve<V> tanh_curve(V x, V beta) {
  const V z = bounded(x) * (beta * constant<V>(2 * kLog2E));
  const Exponential<V> e = Math<V>::exp2(-Math<V>::abs(z));
  const V r = Math<V>::reciprocal(2 + e.minus_one), gap = 2 * e.value * r;
  // Each form is exact to rounding at its own end. The gate's slope is later taken from 1 - size.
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
struct SelfGated : Activation {
  static constexpr int kParameters = 1;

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
  static constexpr const char* kName = "swish";
  template <class V>
  static DYRELU_INLINE Curve<V> curve(V x, V beta) {
    return logistic_curve(times(x, beta * constant<V>(-kLog2E)));
  }
};

// Swish with a fixed beta of 1, which spares a quarter of the arithmetic.
struct SiLU : Activation {
  static constexpr const char* kName = "silu";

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
  static constexpr const char* kName = "lisht";
  static constexpr bool kLongFormula = true;
  template <class V>
  static DYRELU_INLINE Curve<V> curve(V x, V beta) {
    return tanh_curve(x, beta);
  }
};

struct Mish : Activation {
  static constexpr const char* kName = "mish";

  template <class V>
  static DYRELU_INLINE V value(V x, const V*) {
    return times(x, tanh_softplus_curve(x).value);
  }
  template <class V>
  static DYRELU_INLINE V gradient(V x, V g, const V*, V*) {
    return g * gated_slope(x, tanh_softplus_curve(x));
  }
};

struct HardSigmoid : Activation {
  static constexpr const char* kName = "hardsigmoid";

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

struct HardSwish : Activation {
  static constexpr const char* kName = "hardswish";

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

struct LeakyReLU : Activation {
  static constexpr const char* kName = "leaky_relu";
  static constexpr int kParameters = 1;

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

struct ReLU : Activation {
  static constexpr const char* kName = "relu";
  static constexpr bool kOnlyAfterNorm = true;

  template <class V>
  static DYRELU_INLINE V value(V x, const V*) {
    return Math<V>::at_least(x, V{});
  }
  template <class V>
  static DYRELU_INLINE V gradient(V x, V g, const V*, V*) {
    return x <= 0 ? V{} : g;
  }
};

struct ReLU6 : Activation {
  static constexpr const char* kName = "relu6";
  static constexpr bool kOnlyAfterNorm = true;

  template <class V>
  static DYRELU_INLINE V value(V x, const V*) {
    return clamp(x, 0, 6);
  }
  template <class V>
  static DYRELU_INLINE V gradient(V x, V g, const V*, V*) {
    return ((x <= 0) | (x >= 6)) ? V{} : g;
  }
};

// The largest of K lines. The parameters are K slopes, then K intercepts.
template <int K>
struct MaxAffine : Activation {
  static constexpr const char* kName = "max_affine";
  static constexpr int kParameters = 2 * K;
  static constexpr int kPieces = K;

  // A later line must be greater, or the first NaN.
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

// DY-ReLU's gates. Their slope follows from their value, which is all that backward keeps.
struct SigmoidGate {
  template <class V>
  static DYRELU_INLINE V value(V t) {
    return tanh_curve(t, constant<V>(0.5)).value;
  }
  template <class W>
  static DYRELU_INLINE W slope_at(W value) {
    return (1 - value) * (1 + value) / 2;
  }
};

struct HardGate {
  template <class V>
  static DYRELU_INLINE V value(V t) {
    return clamp(t / 3, -1, 1);
  }
  template <class W>
  static DYRELU_INLINE W slope_at(W value) {
    return Math<W>::abs(value) >= 1 ? W(0) : W(1.0 / 3);
  }
};

template <class... Types>
struct TypeList {};

// Every activation that has kernels. A K between two of these runs on the next one up.
using Activations = TypeList<Swish, SiLU, LiSHT, Mish, HardSigmoid, HardSwish, LeakyReLU, ReLU,
                             ReLU6, MaxAffine<2>, MaxAffine<3>, MaxAffine<4>, MaxAffine<8>>;

}  // namespace dyrelu
