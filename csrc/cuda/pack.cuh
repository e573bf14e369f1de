// Packs of adjacent elements, which a thread moves with one instruction.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "math/passes.h"

namespace dyrelu {

DYRELU_INLINE float widen(Float16 x) { return __half2float(__half_raw{x.bits}); }
DYRELU_INLINE float widen(BFloat16 x) { return __bfloat162float(__nv_bfloat16_raw{x.bits}); }

namespace cuda {

constexpr int kPackBytes = 16;

template <class T, int kCount, bool kHalves = sizeof(T) == 2>
struct alignas(sizeof(T) * kCount) Pack {
  T elements[kCount];

  DYRELU_INLINE T wide(int i) const { return elements[i]; }
  DYRELU_INLINE T stored(int i) const { return elements[i]; }
  DYRELU_INLINE void insert(int i, T value) { elements[i] = value; }
  DYRELU_INLINE void narrow(const T* values) {
    DYRELU_UNROLL
    for (int i = 0; i < kCount; ++i) elements[i] = values[i];
  }
};

// Halves stay in pairs until they are used. As separate registers they would be unpacked right
// after each load, and the next load would wait for that.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack<T, kCount, true> {
  uint32_t pairs[kCount / 2];

  DYRELU_INLINE float wide(int i) const {
    if constexpr (std::is_same_v<T, Float16>) return widen(stored(i));
    return cast<float>(i % 2 ? pairs[i / 2] & 0xffff0000u : pairs[i / 2] << 16);
  }
  DYRELU_INLINE T stored(int i) const { return {uint16_t(pairs[i / 2] >> i % 2 * 16)}; }
  // Into a pack that started as zeros.
  DYRELU_INLINE void insert(int i, T value) { pairs[i / 2] |= uint32_t(value.bits) << i % 2 * 16; }
  DYRELU_INLINE void narrow(const float* values) {
    DYRELU_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      pairs[i / 2] = std::is_same_v<T, Float16>
                         ? cast<uint32_t>(__floats2half2_rn(values[i], values[i + 1]))
                         : cast<uint32_t>(__floats2bfloat162_rn(values[i], values[i + 1]));
    }
  }

  template <class To, class From>
  static DYRELU_INLINE To cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
  }
};

template <class T, int kCount>
DYRELU_INLINE void store_whole(T* to, const Pack<T, kCount>& pack) {
#ifdef __CUDA_ARCH__  // nvcc would merge this with the stores of a partial pack, into narrow ones
  if constexpr (sizeof pack == kPackBytes) {
    uint4 words;
    memcpy(&words, &pack, sizeof words);
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
                 "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
                 : "memory");
    return;
  }
#endif
  *reinterpret_cast<Pack<T, kCount>*>(to) = pack;
}

// Bit i is set if element i of a pack lies in [begin, end), counted from the pack's start.
template <int kCount>
DYRELU_INLINE unsigned elements_between(int begin, int end) {
  const auto below = [](int i) { return (1u << (i < 0 ? 0 : (i > kCount ? kCount : i))) - 1; };
  return below(end) & ~below(begin);
}

// The packs of x and the gradient that a thread has in flight: `kPacks` of each, `step` apart.
template <class P, class T, int kCount, int kPacks>
struct InFlight {
  Pack<T, kCount> x[kPacks] = {}, grad[kPacks] = {};
  unsigned masks[kPacks];  // the elements of each pack that this thread is to compute

  // If not `whole`, elements come one by one, `gap` apart, and those outside the masks are not
  // touched.
  DYRELU_INLINE void load(const Sweep& s, int64_t start, int64_t step, bool whole, int gap = 1) {
    const T* xs = static_cast<const T*>(s.x) + start;
    const T* grads = P::kReadsGrad ? static_cast<const T*>(s.grad) + start : nullptr;
    if (whole) {
      DYRELU_UNROLL
      for (int u = 0; u < kPacks; ++u) {
        if (!masks[u]) continue;
        x[u] = *reinterpret_cast<const Pack<T, kCount>*>(xs + u * step);
        if (P::kReadsGrad) grad[u] = *reinterpret_cast<const Pack<T, kCount>*>(grads + u * step);
      }
      return;
    }
    // The pointers walk, or the compiler would keep each multiple of `gap` in registers.
    DYRELU_UNROLL
    for (int u = 0; u < kPacks; ++u) {
      const T *next_x = xs + u * step, *next_grad = P::kReadsGrad ? grads + u * step : nullptr;
      DYRELU_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const bool wanted = masks[u] >> i & 1;
        x[u].insert(i, wanted ? *next_x : T{});
        next_x += gap;
        if (!P::kReadsGrad) continue;
        grad[u].insert(i, wanted ? *next_grad : T{});
        next_grad += gap;
      }
    }
  }

  DYRELU_INLINE void store(const Sweep& s, int u, int64_t at, const Wide<T>* values, bool aligned,
                           int gap = 1) const {
    if (!P::kWrites || (P::kSums > 0 && !s.out)) return;
    T* out = static_cast<T*>(s.out) + at;
    Pack<T, kCount> pack;
    pack.narrow(values);
    if (aligned && masks[u] == (1u << kCount) - 1) {
      store_whole(out, pack);
      return;
    }
    DYRELU_UNROLL
    for (int i = 0; i < kCount; ++i, out += gap) {
      if (masks[u] >> i & 1) *out = pack.stored(i);
    }
  }
};

inline bool starts_on_packs(const Sweep& s) {
  return (uintptr_t(s.x) | uintptr_t(s.grad) | uintptr_t(s.out)) % kPackBytes == 0;
}

}  // namespace cuda
}  // namespace dyrelu
