// A run of vectors that share their parameters: loads, arithmetic and stores, for both layouts.
#pragma once

#include "cpu/memory.h"
#include "math/passes.h"

namespace dyrelu::cpu {

// The hardware's own prefetching stops at each page, and leaves a core short of memory's bandwidth.
constexpr int64_t kPrefetchBytes = 6144;

template <class P, class T>
class Streams {
 public:
  using V = Vector<Wide<T>>;
  // The vectors to take at once. A pass with more sums seldom writes, and needs its registers.
  static constexpr int kGroup = P::kWrites && P::kSums <= 1 ? kStoredTogether<T> : 1;

  const AllLanes whole;  // the count to give for whole vectors

  explicit DYRELU_INLINE Streams(const Sweep& s)
      : whole{P::kWrites && s.outgrows_cache && can_stream(s)},
        s_(s),
        x_(static_cast<const T*>(s.x)),
        grad_(static_cast<const T*>(s.grad)),
        out_(static_cast<T*>(s.out)) {}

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
      prefetch(upcoming + int64_t(first) * kLanes<Wide<T>>);
      V outputs[kCount];
      DYRELU_UNROLL
      for (int j = 0; j < kCount; ++j) {
        const int i = first + j;
        const Results<V> results = P::apply(inputs(at + i * step, count, read, i), p, sums);
        outputs[j] = results.out;
        if constexpr (P::kSumsPositions) add(i, results.position_term);
      }
      if (writes()) store_group<kCount>(out_ + at + first * step, step, outputs, count);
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
    Inputs<V> in{load(x_ + at, count), V{}, V{}, V{}};
    if constexpr (P::kReadsGrad) {
      in.grad = load(grad_ + at, count);
#ifdef __AVX512F__  // or GCC makes that a masked load, which waits until a piece is picked
      asm("" : "+v"(in.grad));
#endif
    }
    if constexpr (P::kReadsAttention) in.attention = limit_attention(s_, read(s_.attention, i));
    if constexpr (P::kReadsScoreGrad) in.score_grad = read(s_.score_grad, i);
    return in;
  }

  // The output too: fetching the inputs alone is slower than fetching nothing.
  DYRELU_INLINE void prefetch(int64_t at) const {
    __builtin_prefetch(ahead(x_, at));
    if constexpr (P::kReadsGrad) __builtin_prefetch(ahead(grad_, at));
    if (writes() && !whole.streamed) __builtin_prefetch(ahead(out_, at), 1);
  }

  static DYRELU_INLINE const void* ahead(const T* base, int64_t at) {
    // As an integer, since it may lie past the tensor's end.
    return reinterpret_cast<const void*>(uintptr_t(base) + at * sizeof(T) + kPrefetchBytes);
  }

  // Every vector must be aligned, and each cache line be filled at one go.
  static bool can_stream(const Sweep& s) {
    const Shape& shape = s.shape;
    const int64_t row = shape.channels_last ? shape.channels : shape.positions;
    const bool aligned = uintptr_t(s.out) % sizeof(Stored<T>) == 0 &&
                         (row % kLanes<Wide<T>> == 0 || row == shape.elements());
    return kCanStream && aligned && (!shape.channels_last || sizeof(Stored<T>) == 64);
  }

  DYRELU_INLINE bool writes() const { return P::kWrites && (P::kSums == 0 || out_); }

  const Sweep& s_;
  const T *x_, *grad_;
  T* out_;
};

}  // namespace dyrelu::cpu
