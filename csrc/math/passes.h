// What each pass does to one element. The loops around them are in cpu/ and cuda/.
//
//   load(sweep, n, c, p)     fills the kParameters numbers that hold for a whole (n, c)
//   apply(in, p, sums)       gives the element's results, and adds to the kSums sums of (n, c)
//   finish(p, sums)          turns those into the sums to write, linearly; adds the kDerivedSums
#pragma once

#include "math/activations.h"
#include "math/sweep.h"

namespace dyrelu {

template <class V>
struct Inputs {
  V x, grad, attention, score_grad;
};

template <class V>
struct Results {
  V out, position_term;
};

struct PassTraits {
  static constexpr int kParameters = 0, kSums = 0, kDerivedSums = 0;
  static constexpr bool kReadsGrad = false, kReadsAttention = false, kReadsScoreGrad = false;
  static constexpr bool kWrites = false, kSumsPositions = false, kLongFormula = false;
  static constexpr bool kPerChannel = true;  // if not, any dense tensor runs as one planar row

  // The x that, with a gradient of 0, adds nothing to the sums.
  template <class W>
  static DYRELU_INLINE W neutral_x(const W*) {
    return 0;
  }
  template <class V>
  static DYRELU_INLINE void finish(const V*, V*) {}
};

// One number in every lane of V.
template <class V>
DYRELU_INLINE V spread(const Number& number) {
  return Math<V>::splat(number.as<typename Math<V>::Scalar>());
}
template <class V>
DYRELU_INLINE V spread(Array array, int64_t index) {
  return Math<V>::splat(array.as<typename Math<V>::Scalar>()[index]);
}

template <class V>
DYRELU_INLINE V limit_attention(const Sweep& s, V attention) {
  return Math<V>::at_most(attention, spread<V>(s.attention_limit));
}

// C++ has no arrays of length 0.
constexpr DYRELU_INLINE int room_for(int count) { return count > 0 ? count : 1; }

// The mean over positions and, with attention, each position's score.
template <Fusion kFusion>
struct Pool : PassTraits {
  static constexpr bool kSumsPositions = kFusion == Fusion::kAttention;
  static constexpr int kParameters = 1 + kSumsPositions, kSums = 1;

  template <class V>
  static DYRELU_INLINE void load(const Sweep& s, int64_t, int64_t c, V* p) {
    p[0] = spread<V>(s.per_position);
    if constexpr (kSumsPositions) p[1] = spread<V>(s.attention_weight, c);
  }
  template <class V>
  static DYRELU_INLINE Results<V> apply(const Inputs<V>& in, const V* p, V* sums) {
    sums[0] += in.x * p[0];
    return {V{}, in.x * p[kParameters - 1]};
  }
};

// The first two moments about a pivot near the mean, so that the variance does not cancel.
struct Moments : PassTraits {
  static constexpr int kParameters = 1, kSums = 2;

  template <class V>
  static DYRELU_INLINE void load(const Sweep& s, int64_t, int64_t c, V* p) {
    p[0] = spread<V>(s.pivot, c);
  }
  template <class W>
  static DYRELU_INLINE W neutral_x(const W* p) {
    return p[0];
  }
  template <class V>
  static DYRELU_INLINE Results<V> apply(const Inputs<V>& in, const V* p, V* sums) {
    const V centred = in.x - p[0];
    sums[0] += centred;
    sums[1] = mul_add(centred, centred, sums[1]);
    return {V{}, V{}};
  }
};

// Shared by the passes that evaluate an activation: its parameters, then the norm's three.
template <class Act, Fusion kFusion>
struct ActivationPass : PassTraits {
  static constexpr bool kNorm = kFusion == Fusion::kNorm;
  static constexpr bool kReadsAttention = kFusion == Fusion::kAttention;
  static constexpr bool kWrites = true, kPerChannel = kNorm || Act::kParameters > 0;
  static constexpr bool kLongFormula = Act::kLongFormula;
  static constexpr int kMeanAt = Act::kParameters, kScaleAt = kMeanAt + 1, kOffsetAt = kMeanAt + 2;
  static constexpr int kParameters = Act::kParameters + 3 * kNorm;

  template <class V>
  static DYRELU_INLINE void load(const Sweep& s, int64_t n, int64_t c, V* p) {
    if constexpr (Act::kPieces > 0) {
      const int64_t slopes = s.slopes.row(n, c), intercepts = s.intercepts.row(n, c);
      DYRELU_UNROLL
      for (int k = 0; k < Act::kPieces; ++k) {
        // Spare pieces repeat the last one, and so never beat it.
        const int from = k == 0 || k < s.pieces ? k : s.pieces - 1;
        p[k] = mul_add(spread<V>(s.slopes.values, slopes + from), spread<V>(s.slope_scale),
                       spread<V>(s.slope_base[k]));
        p[Act::kPieces + k] = mul_add(spread<V>(s.intercepts.values, intercepts + from),
                                      spread<V>(s.intercept_scale), spread<V>(s.intercept_base[k]));
      }
    } else if constexpr (Act::kParameters > 0) {
      p[0] =
          s.slopes.values ? spread<V>(s.slopes.values, s.slopes.row(n, c)) : spread<V>(s.constant);
    }
    if constexpr (kNorm) {
      p[kMeanAt] = spread<V>(s.statistics, kMean * s.shape.channels + c);
      p[kScaleAt] = spread<V>(s.statistics, kScale * s.shape.channels + c);
      p[kOffsetAt] = spread<V>(s.statistics, kOffset * s.shape.channels + c);
    }
  }

  template <class V>
  static DYRELU_INLINE V normalised(V x, const V* p) {
    if constexpr (kNorm) x = mul_add(x - p[kMeanAt], p[kScaleAt], p[kOffsetAt]);
    return x;
  }
  template <class V>
  static DYRELU_INLINE V attended(V value, const Inputs<V>& in) {
    if constexpr (kReadsAttention) value *= in.attention;
    return value;
  }
};

template <class Act, Fusion kFusion>
struct Forward : ActivationPass<Act, kFusion> {
  template <class V>
  static DYRELU_INLINE Results<V> apply(const Inputs<V>& in, const V* p, V*) {
    return {Forward::attended(Act::value(Forward::normalised(in.x, p), p), in), V{}};
  }
};

// The parameters' gradients, and the input's as it would be if no parameter depended on the input.
// A norm adds two sums: the gradient of its output, and that times x - mean.
template <class Act, Fusion kFusion>
struct Backward : ActivationPass<Act, kFusion> {
  using Base = ActivationPass<Act, kFusion>;
  static constexpr bool kReadsGrad = true, kSumsPositions = Base::kReadsAttention;
  static constexpr int kSums = Act::kParameters + 2 * Base::kNorm;

  template <class V>
  static DYRELU_INLINE Results<V> apply(const Inputs<V>& in, const V* p, V* sums) {
    const V u = Base::normalised(in.x, p);
    const V du = Act::gradient(u, Base::attended(in.grad, in), p, sums);
    if constexpr (Base::kNorm) {
      sums[kSums - 2] += du;
      sums[kSums - 1] = mul_add(du, in.x - p[Base::kMeanAt], sums[kSums - 1]);
      return {du * p[Base::kScaleAt], V{}};
    } else {
      return {du, in.grad * Act::value(u, p)};
    }
  }
};

// Only DY-ReLU puts pieces after a norm, and its input's gradient takes a pass of its own. All the
// same sums follow from each piece's totals of the gradient, and of that times x - mean.
template <int K>
struct Backward<MaxAffine<K>, Fusion::kNorm> : ActivationPass<MaxAffine<K>, Fusion::kNorm> {
  using Base = ActivationPass<MaxAffine<K>, Fusion::kNorm>;
  static constexpr bool kReadsGrad = true, kWrites = false;
  static constexpr int kSums = 2 * K + 2, kDerivedSums = 2;

  template <class V>
  static DYRELU_INLINE Results<V> apply(const Inputs<V>& in, const V* p, V* sums) {
    MaxAffine<K>::gradient(Base::normalised(in.x, p), in.grad, p, sums, in.x - p[Base::kMeanAt]);
    return {V{}, V{}};
  }
  template <class V>
  static DYRELU_INLINE void finish(const V* p, V* sums) {
    sums[2 * K] = sums[2 * K + 1] = V{};
    DYRELU_UNROLL
    for (int k = 0; k < K; ++k) {
      sums[2 * K] = mul_add(p[k], sums[K + k], sums[2 * K]);
      sums[2 * K + 1] = mul_add(p[k], sums[k], sums[2 * K + 1]);
      sums[k] = mul_add(sums[k], p[Base::kScaleAt], sums[K + k] * p[Base::kOffsetAt]);
    }
  }
};

// The input's whole gradient, with what reaches it through the pool, the batch statistics and the
// attention scores. The one sum is the attention weight's gradient.
template <class Act, Fusion kFusion>
struct InputGradient : ActivationPass<Act, kFusion> {
  using Base = ActivationPass<Act, kFusion>;
  static constexpr bool kReadsGrad = true, kReadsScoreGrad = Base::kReadsAttention;
  static constexpr int kShiftAt = Base::kParameters, kFactorAt = kShiftAt + 1;
  static constexpr int kParameters = kFactorAt + (kFusion != Fusion::kNone);
  static constexpr int kSums = kReadsScoreGrad;

  template <class V>
  static DYRELU_INLINE void load(const Sweep& s, int64_t n, int64_t c, V* p) {
    Base::load(s, n, c, p);
    p[kShiftAt] = V{};
    if constexpr (Act::kPieces > 0) {
      p[kShiftAt] = spread<V>(s.pooled_grad, n * s.shape.channels + c) * spread<V>(s.per_position);
    }
    if constexpr (Base::kNorm) {
      p[kShiftAt] += spread<V>(s.norm_correction, c);
      p[kFactorAt] = spread<V>(s.norm_correction, s.shape.channels + c);
    } else if constexpr (kReadsScoreGrad) {
      p[kFactorAt] = spread<V>(s.attention_weight, c);
    }
  }

  template <class V>
  static DYRELU_INLINE Results<V> apply(const Inputs<V>& in, const V* p, V* sums) {
    V unused[room_for(Act::kParameters)] = {};
    const V u = Base::normalised(in.x, p);
    V dx = Act::gradient(u, Base::attended(in.grad, in), p, unused) + p[kShiftAt];
    if constexpr (Base::kNorm) {
      dx = mul_add(in.x - p[Base::kMeanAt], p[kFactorAt], dx) * p[Base::kScaleAt];
    } else if constexpr (kReadsScoreGrad) {
      dx = mul_add(in.score_grad, p[kFactorAt], dx);
      sums[0] = mul_add(in.score_grad, in.x, sums[0]);
    }
    return {dx, V{}};
  }
};

}  // namespace dyrelu
