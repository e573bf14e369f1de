// A run of vectors that share their parameters: loads, arithmetic and stores, for both layouts.
#pragma once

#include "cpu/memory.h"
#include "cpu/tiling.h"
#include "math/passes.h"

namespace dyrelu::cpu {

template <class P, class T>
class Streams {
 public:
  using V = Vector<Wide<T>>;
  // The vectors to take at once. A pass with more sums seldom writes, and needs its registers.
  static constexpr int kGroup = P::kWrites && P::kSums <= 1 ? kStoredTogether<T> : 1;

  const AllLanes whole;  // the count to give for whole vectors

  DYRELU_INLINE Streams(const Sweep& s, const Tiling& tiling)
      : whole{P::kWrites && tiling.outgrows_cache && can_stream(s)},
        x_(static_cast<const T*>(s.x)),
        grad_(static_cast<const T*>(s.grad)),
        residual_(static_cast<const T*>(s.residual.values)),
        out_(static_cast<T*>(s.out)),
        residual_grad_(static_cast<T*>(s.residual.grad)),
        scale_(s.scale),
        score_grad_(s.pooling.score_grad) {}

  DYRELU_INLINE ~Streams() {
    if (whole.streamed) finish_streaming();
  }

  // Takes `vectors` vectors of `count` lanes, `step` elements apart from `at`, and prefetches as
  // many that follow `upcoming`. For the i-th, read(table, i) gives its entries of a table that
  // goes by position, and add(i, term) takes its terms of the position sums.
  template <class Count, class Read, class Add>
  DYRELU_INLINE void run(int vectors, Count count, int64_t at, int64_t step, int64_t upcoming,
                         const V* p, V* sums, Read read, Add add) const {
    const auto take = [&](int first, auto group) __attribute__((always_inline)) {
      constexpr int kCount = decltype(group)::value;
      prefetch_streams(upcoming + int64_t(first) * kLanes<Wide<T>>);
      V outputs[kCount], residual_grads[kCount];
      DYRELU_UNROLL
      for (int j = 0; j < kCount; ++j) {
        const int i = first + j;
        const Results<V> results = P::apply(inputs(at + i * step, count, read, i), p, sums);
        outputs[j] = results.out, residual_grads[j] = results.residual_grad;
        if constexpr (P::kSumsPositions) add(i, results.position_term);
      }
      const int64_t to = at + first * step;
      if (writes()) store_group<kCount>(out_ + to, step, outputs, count);
      if (writes_residual()) store_group<kCount>(residual_grad_ + to, step, residual_grads, count);
    };
    int i = 0;
    if constexpr (kGroup > 1 && std::is_same_v<Count, AllLanes>) {
      DYRELU_NO_UNROLL
      for (; i + kGroup <= vectors; i += kGroup) take(i, std::integral_constant<int, kGroup>{});
    }
    DYRELU_NO_UNROLL
    for (; i < vectors; ++i) take(i, std::integral_constant<int, 1>{});
  }

 private:
  template <class Count, class Read>
  DYRELU_INLINE Inputs<V> inputs(int64_t at, Count count, Read read, int i) const {
    Inputs<V> in{load(x_ + at, count)};
    if constexpr (P::kReadsGrad) {
      in.grad = load(grad_ + at, count);
#ifdef __AVX512F__  // or GCC makes that a masked load, which waits until a piece is picked
      asm("" : "+v"(in.grad));
#endif
    }
    if constexpr (P::kReadsResidual) in.residual = load(residual_ + at, count);
    if constexpr (P::kReadsScale) in.scale = scale_.limited(read(scale_.values, i));
    if constexpr (P::kReadsScoreGrad) in.score_grad = read(score_grad_, i);
    return in;
  }

  // The outputs too: fetching the inputs alone is slower than fetching nothing.
  DYRELU_INLINE void prefetch_streams(int64_t at) const {
    const int64_t ahead = at * sizeof(T) + kPrefetchBytes;
    prefetch(x_, ahead);
    if constexpr (P::kReadsGrad) prefetch(grad_, ahead);
    if constexpr (P::kReadsResidual) prefetch(residual_, ahead);
    if (writes() && !whole.streamed) prefetch<true>(out_, ahead);
    if (writes_residual() && !whole.streamed) prefetch<true>(residual_grad_, ahead);
  }

  // Every vector must be aligned, and each cache line be filled at one go.
  static bool can_stream(const Sweep& s) {
    const Shape& shape = s.shape;
    const int64_t row = shape.channels_last ? shape.channels : shape.positions;
    const bool aligned = (uintptr_t(s.out) | uintptr_t(s.residual.grad)) % sizeof(Stored<T>) == 0 &&
                         (row % kLanes<Wide<T>> == 0 || row == shape.elements());
    return kCanStream && aligned && (!shape.channels_last || sizeof(Stored<T>) == kCacheLineBytes);
  }

  DYRELU_INLINE bool writes() const { return P::kWrites && (!P::kMayOmitOut || out_); }
  DYRELU_INLINE bool writes_residual() const { return P::kWritesResidualGrad && residual_grad_; }

  // Copies, which no store can alias.
  const T *const x_, *const grad_, *const residual_;
  T *const out_, *const residual_grad_;
  const ScaleStage scale_;
  const Array score_grad_;
};

}  // namespace dyrelu::cpu
