// Packs of adjacent elements, which a thread moves with one instruction.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "math/passes.h"

namespace dyrelu::cuda {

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
    if constexpr (std::is_same_v<T, Float16>) return __half2float(__half_raw{stored(i).bits});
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

// The packs that a thread has in flight: `kPacks` of each tensor that pass P reads, `step` apart.
template <class P, class T, int kCount, int kPacks>
struct InFlight {
  using W = Wide<T>;

  Pack<T, kCount> x[kPacks] = {}, grad[kPacks] = {}, residual[kPacks] = {};
  unsigned masks[kPacks];  // the elements of each pack that this thread is to compute

  // If not `whole`, elements come one by one, `gap` apart, and those outside the masks are not
  // touched.
  DYRELU_INLINE void load(const Sweep& s, int64_t start, int64_t step, bool whole, int gap = 1) {
    const auto for_each_tensor = [&](int u, int64_t at, auto fetch) {
      fetch(x[u], static_cast<const T*>(s.x) + at);
      if constexpr (P::kReadsGrad) fetch(grad[u], static_cast<const T*>(s.grad) + at);
      if constexpr (P::kReadsResidual) {
        fetch(residual[u], static_cast<const T*>(s.residual.values) + at);
      }
    };
    if (whole) {
      DYRELU_UNROLL
      for (int u = 0; u < kPacks; ++u) {
        if (!masks[u]) continue;
        for_each_tensor(u, start + u * step, [](Pack<T, kCount>& pack, const T* from) {
          pack = *reinterpret_cast<const Pack<T, kCount>*>(from);
        });
      }
      return;
    }
    DYRELU_UNROLL
    for (int u = 0; u < kPacks; ++u) {
      // The index walks, or the compiler would keep each multiple of `gap` in registers.
      int64_t at = start + u * step;
      DYRELU_UNROLL
      for (int i = 0; i < kCount; ++i, at += gap) {
        for_each_tensor(u, at, [&](Pack<T, kCount>& pack, const T* from) {
          pack.insert(i, masks[u] >> i & 1 ? *from : T{});
        });
      }
    }
  }

  DYRELU_INLINE Inputs<W> inputs(int u, int i, W scale, W score_grad) const {
    return {x[u].wide(i), grad[u].wide(i), residual[u].wide(i), scale, score_grad};
  }

  DYRELU_INLINE void store(const Sweep& s, int u, int64_t at, const W* out, const W* residual_grad,
                           bool aligned, int gap = 1) const {
    const auto write = [&](void* tensor, const W* values) {
      T* to = static_cast<T*>(tensor) + at;
      Pack<T, kCount> pack;
      pack.narrow(values);
      if (aligned && masks[u] == (1u << kCount) - 1) return store_whole(to, pack);
      DYRELU_UNROLL
      for (int i = 0; i < kCount; ++i, to += gap) {
        if (masks[u] >> i & 1) *to = pack.stored(i);
      }
    };
    if (P::kWrites && (!P::kMayOmitOut || s.out)) write(s.out, out);
    if (P::kWritesResidualGrad && s.residual.grad) write(s.residual.grad, residual_grad);
  }
};

inline bool starts_on_packs(const Sweep& s) {
  const uintptr_t addresses = uintptr_t(s.x) | uintptr_t(s.grad) | uintptr_t(s.out) |
                              uintptr_t(s.residual.values) | uintptr_t(s.residual.grad);
  return addresses % kPackBytes == 0;
}

}  // namespace dyrelu::cuda
