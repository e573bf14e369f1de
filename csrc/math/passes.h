// What each pass does to one element. The loops around them are in cpu/ and cuda/.
//
//   load(sweep, read, p)     fills the kParameters numbers that hold for a whole (sample, channel)
//   apply(in, p, sums)       gives the element's results, and adds to that pair's kSums sums
//   finish(p, sums)          turns those into the sums to write, and fills the last kDerivedSums.
//                            It is linear, so it may run before sums are added across threads.
//
// An element whose inputs are all 0 adds nothing to the sums, so a loop may pad with such.
#pragma once

#include "math/activations.h"
#include "math/sweep.h"

namespace dyrelu {

template <class V>
struct Inputs {
  V x, grad, residual, scale, score_grad;
};

template <class V>
struct Results {
  V out, residual_grad, position_term;
};

struct PassTraits {
  static constexpr int kParameters = 0, kSums = 0, kDerivedSums = 0;
  static constexpr bool kReadsGrad = false, kReadsResidual = false;
  static constexpr bool kReadsScale = false, kReadsScoreGrad = false;
  static constexpr bool kWrites = false, kMayOmitOut = false, kWritesResidualGrad = false;
  static constexpr bool kSumsPositions = false, kLongFormula = false;
  static constexpr bool kPerChannel = true;  // if not, any dense tensor runs as one planar row

  template <class V>
  static DYRELU_INLINE void finish(const V*, V*) {}
};

template <class V>
using ScalarOf = typename Math<V>::Scalar;

// The mean over positions and, with kScores, each position's score for attention.
template <bool kScores>
struct Pool : PassTraits {
  static constexpr bool kSumsPositions = kScores;
  static constexpr int kParameters = 1 + kScores, kSums = 1;

  template <class V, class Reader>
  static DYRELU_INLINE void load(const Sweep& s, const Reader& read, V* p) {
    p[0] = broadcast<V>(s.pooling.per_position);
    if constexpr (kScores) p[1] = read(s.pooling.score_weight.as<ScalarOf<V>>(), {0, 1});
  }
  template <class V>
  static DYRELU_INLINE Results<V> apply(const Inputs<V>& in, const V* p, V* sums) {
    sums[0] += in.x * p[0];
    return {V{}, V{}, in.x * p[kParameters - 1]};
  }
};

// Shared by the passes that evaluate an activation. Its parameters come first, then the norm's.
template <class Act, unsigned kStages>
struct ActivationPass : PassTraits {
  static_assert(Act::kParameters <= kMaxParameters, "raise kMaxParameters");
  static constexpr bool kHasNorm = kStages & kNorm;
  static constexpr bool kReadsResidual = kStages & kResidual, kReadsScale = kStages & kScale;
  static constexpr bool kWrites = true, kPerChannel = kHasNorm || Act::kParameters > 0;
  static constexpr bool kLongFormula = Act::kLongFormula;
  static constexpr int kMeanAt = Act::kParameters, kGainAt = kMeanAt + 1, kOffsetAt = kMeanAt + 2;
  static constexpr int kParameters = Act::kParameters + 3 * kHasNorm;

  template <class V, class Reader>
  static DYRELU_INLINE void load(const Sweep& s, const Reader& read, V* p) {
    using W = ScalarOf<V>;
    // All slopes are in one table, and all intercepts: sharing the strides spares arithmetic.
    constexpr int kPerTable = at_least_one(Act::kPieces);
    DYRELU_UNROLL
    for (int first = 0; first < Act::kParameters; first += kPerTable) {
      const Parameter* own = s.parameters + first;
      DYRELU_UNROLL
      for (int k = 0; k < kPerTable; ++k) p[first + k] = broadcast<V>(own[k].base);
      if (!own->values) continue;
      DYRELU_UNROLL
      for (int k = 0; k < kPerTable; ++k) {
        const V value = read(own[k].values.as<W>(), own->strides);
        p[first + k] = mul_add(value, broadcast<V>(own->scale), p[first + k]);
      }
    }
    if constexpr (kHasNorm) {
      const Planes& statistics = s.norm.statistics;
      p[kMeanAt] = read(statistics.plane<W>(kMean), statistics.strides());
      p[kGainAt] = read(statistics.plane<W>(kGain), statistics.strides());
      p[kOffsetAt] = read(statistics.plane<W>(kOffset), statistics.strides());
    }
  }

  // The activation's input.
  template <class V>
  static DYRELU_INLINE V before(const Inputs<V>& in, const V* p) {
    V u = in.x;
    if constexpr (kHasNorm) u = mul_add(u - p[kMeanAt], p[kGainAt], p[kOffsetAt]);
    if constexpr (kReadsResidual) u += in.residual;
    return u;
  }
  template <class V>
  static DYRELU_INLINE V scaled(V value, const Inputs<V>& in) {
    if constexpr (kReadsScale) value *= in.scale;
    return value;
  }
  // The gradient of the activation's input. Adds its parameters' gradients to `sums`.
  template <class V>
  static DYRELU_INLINE V gradient(const Inputs<V>& in, const V* p, V* sums) {
    const V at = kReadsResidual && Act::kGradientFromOutput ? in.residual : before(in, p);
    return Act::gradient(at, scaled(in.grad, in), p, sums);
  }
};

template <class Act, unsigned kStages>
struct Forward : ActivationPass<Act, kStages> {
  template <class V>
  static DYRELU_INLINE Results<V> apply(const Inputs<V>& in, const V* p, V*) {
    return {Forward::scaled(Act::value(Forward::before(in, p), p), in), V{}, V{}};
  }
};

// The parameters' gradients, and the inputs' as they would be if no parameter or statistic depended
// on x. A norm adds two sums: the gradient of its output, and that times x - mean.
template <class Act, unsigned kStages, bool kLinesAfterNorm = Act::kPieces && kStages == kNorm>
struct Backward : ActivationPass<Act, kStages> {
  using Base = ActivationPass<Act, kStages>;
  static constexpr bool kReadsGrad = true, kSumsPositions = Base::kReadsScale;
  static constexpr int kSums = Act::kLearnable + 2 * Base::kHasNorm;
  // Lines after a norm leave the inputs' gradients to InputGradient, to stay within registers.
  static constexpr bool kWrites = !(Base::kHasNorm && Act::kPieces > 0);
  static constexpr bool kWritesResidualGrad = kWrites && Base::kReadsResidual;
  static constexpr bool kMayOmitOut = kSums > 0;

  template <class V>
  static DYRELU_INLINE Results<V> apply(const Inputs<V>& in, const V* p, V* sums) {
    const V du = Base::gradient(in, p, sums);
    if constexpr (Base::kHasNorm) {
      sums[kSums - 2] += du;
      sums[kSums - 1] = mul_add(du, in.x - p[Base::kMeanAt], sums[kSums - 1]);
      return {du * p[Base::kGainAt], du, V{}};
    } else {
      return {du, du, in.grad * Act::value(Base::before(in, p), p)};
    }
  }
};

// For lines straight after a norm, the norm's two sums and the slopes' follow from each piece's
// totals of the gradient, and of the gradient times x - mean.
template <class Act>
struct Backward<Act, kNorm, true> : ActivationPass<Act, kNorm> {
  using Base = ActivationPass<Act, kNorm>;
  static constexpr int K = Act::kPieces;
  static constexpr bool kReadsGrad = true, kWrites = false;
  static constexpr int kSums = 2 * K + 2, kDerivedSums = 2;

  template <class V>
  static DYRELU_INLINE Results<V> apply(const Inputs<V>& in, const V* p, V* sums) {
    Act::gradient(Base::before(in, p), in.grad, p, sums, in.x - p[Base::kMeanAt]);
    return {V{}, V{}, V{}};
  }
  template <class V>
  static DYRELU_INLINE void finish(const V* p, V* sums) {
    sums[2 * K] = sums[2 * K + 1] = V{};
    DYRELU_UNROLL
    for (int k = 0; k < K; ++k) {
      sums[2 * K] = mul_add(p[k], sums[K + k], sums[2 * K]);
      sums[2 * K + 1] = mul_add(p[k], sums[k], sums[2 * K + 1]);
      sums[k] = mul_add(sums[k], p[Base::kGainAt], sums[K + k] * p[Base::kOffsetAt]);
    }
  }
};

// The inputs' whole gradients, with what reaches them through the pool, the statistics and the
// attention's scores. The one sum is the gradient of the scores' weight.
template <class Act, unsigned kStages>
struct InputGradient : ActivationPass<Act, kStages> {
  using Base = ActivationPass<Act, kStages>;
  static constexpr bool kReadsGrad = true, kReadsScoreGrad = Base::kReadsScale;
  static constexpr bool kWritesResidualGrad = Base::kReadsResidual;
  static constexpr int kSums = kReadsScoreGrad;
  static constexpr bool kMayOmitOut = kSums > 0 || kWritesResidualGrad;
  // dx = du * gain + shift + factor * (x - mean) after a norm, else du + shift + factor * dscore.
  // The pool's share is part of the shift. The residual's gradient needs it by itself too.
  static constexpr bool kPools = Act::kPieces > 0;
  static constexpr int kShiftAt = Base::kParameters, kFactorAt = kShiftAt + 1;
  static constexpr int kPoolAt = kFactorAt + (kStages != 0);
  static constexpr int kParameters = kPoolAt + (kPools && kWritesResidualGrad);

  template <class V, class Reader>
  static DYRELU_INLINE void load(const Sweep& s, const Reader& read, V* p) {
    using W = ScalarOf<V>;
    Base::load(s, read, p);
    V pool{};
    if (kPools && s.pooling.mean_grad) {
      pool = read(s.pooling.mean_grad.as<W>(), {s.shape.channels, 1}) *
             broadcast<V>(s.pooling.per_position);
    }
    if constexpr (kParameters > kPoolAt) p[kPoolAt] = pool;
    if constexpr (Base::kHasNorm) {
      const Planes& correction = s.norm.correction;
      p[kShiftAt] = read(correction.plane<W>(kShift), correction.strides());
      p[kFactorAt] = read(correction.plane<W>(kFactor), correction.strides());
      if constexpr (kPools) p[kShiftAt] = mul_add(pool, p[Base::kGainAt], p[kShiftAt]);
    } else {
      p[kShiftAt] = pool;
      if constexpr (kReadsScoreGrad) p[kFactorAt] = read(s.pooling.score_weight.as<W>(), {0, 1});
    }
  }

  template <class V>
  static DYRELU_INLINE Results<V> apply(const Inputs<V>& in, const V* p, V* sums) {
    V unused[at_least_one(Act::kLearnable)] = {};
    const V du = Base::gradient(in, p, unused);
    Results<V> results{du + p[kShiftAt], du, V{}};
    if constexpr (kParameters > kPoolAt) results.residual_grad += p[kPoolAt];
    if constexpr (Base::kHasNorm) {
      const V correction = mul_add(in.x - p[Base::kMeanAt], p[kFactorAt], p[kShiftAt]);
      results.out = mul_add(du, p[Base::kGainAt], correction);
    } else if constexpr (kReadsScoreGrad) {
      results.out = mul_add(in.score_grad, p[kFactorAt], results.out);
      sums[0] = mul_add(in.score_grad, in.x, sums[0]);
    }
    return results;
  }
};

}  // namespace dyrelu
