// A few vectors of a pass: their loads, arithmetic and stores. Both layouts loop over this.
#pragma once

#include "cpu/memory.h"
#include "math/passes.h"

namespace dyrelu::cpu {

// The hardware's own prefetching stops at each page, and leaves a core short of memory's bandwidth.
constexpr int64_t kPrefetchBytes = 6144;

template <int kCount>
using Group = std::integral_constant<int, kCount>;

template <class P, class T>
struct Streams {
  using V = Vector<Wide<T>>;
  // The vectors to take at once. A pass with more sums seldom writes, and needs its registers.
  static constexpr int kGroup = P::kWrites && P::kSums <= 1 ? kStoredTogether<T> : 1;

  const T *x, *grad;
  T* out;
  const AllLanes whole;

  explicit DYRELU_INLINE Streams(const Sweep& s)
      : x(static_cast<const T*>(s.x)),
        grad(static_cast<const T*>(s.grad)),
        out(static_cast<T*>(s.out)),
        whole{P::kWrites && s.outgrows_cache && can_stream(s)} {}

  DYRELU_INLINE ~Streams() {
    if (whole.streamed) finish_streaming();
  }

  // The output too: fetching the inputs alone is slower than fetching nothing.
  DYRELU_INLINE void prefetch(int64_t at) const {
    __builtin_prefetch(ahead(x, at));
    if constexpr (P::kReadsGrad) __builtin_prefetch(ahead(grad, at));
    if (writes() && !whole.streamed) __builtin_prefetch(ahead(out, at), 1);
  }

  // Takes kCount vectors, `step` elements apart. `in` brings the inputs that go by position.
  template <int kCount, class Count>
  DYRELU_INLINE void apply(int64_t at, int64_t step, Count count, Inputs<V>* in, const V* p,
                           V* sums, V* position_terms) const {
    V outputs[kCount];
    DYRELU_UNROLL
    for (int i = 0; i < kCount; ++i) {
      in[i].x = load(x + at + i * step, count);
      if constexpr (P::kReadsGrad) {
        in[i].grad = load(grad + at + i * step, count);
#ifdef __AVX512F__  // or GCC makes that a masked load, which waits until a piece is picked
        asm("" : "+v"(in[i].grad));
#endif
      }
      const Results<V> results = P::apply(in[i], p, sums);
      outputs[i] = results.out;
      position_terms[i] = results.position_term;
    }
    if (writes()) store_group<kCount>(out + at, step, outputs, count);
  }

 private:
  // Every vector must be aligned, and each cache line be filled at one go.
  static bool can_stream(const Sweep& s) {
    const Shape& shape = s.shape;
    const int64_t row = shape.channels_last ? shape.channels : shape.positions;
    const bool aligned = uintptr_t(s.out) % sizeof(Stored<T>) == 0 &&
                         (row % kLanes<Wide<T>> == 0 || row == shape.elements());
    return kCanStream && aligned && (!shape.channels_last || sizeof(Stored<T>) == 64);
  }

  DYRELU_INLINE bool writes() const { return P::kWrites && (P::kSums == 0 || out); }

  static DYRELU_INLINE const void* ahead(const T* base, int64_t at) {
    // As an integer, since it may lie past the tensor's end.
    return reinterpret_cast<const void*>(uintptr_t(base) + at * sizeof(T) + kPrefetchBytes);
  }
};

}  // namespace dyrelu::cpu
