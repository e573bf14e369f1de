// Moves vectors to and from memory, widening and rounding the half types on the way.
#pragma once

#include <algorithm>

#include "cpu/simd.h"

#if !defined(DYRELU_X86) && !defined(__aarch64__)
#include <c10/util/Half.h>
#endif

namespace dyrelu::cpu {

// A vector's worth of elements as they are stored.
template <class T>
using Stored =
    typename VectorOf<std::conditional_t<sizeof(T) == 2, uint16_t, T>, kLanes<Wide<T>>>::Type;

template <class T>
struct Convert {
  static DYRELU_INLINE Vector<T> widen(Stored<T> stored) { return stored; }
  static DYRELU_INLINE Stored<T> narrow(Vector<T> wide) { return wide; }
};

#if defined(__AVX512F__)
using HalfRegister = __m256i;
#elif defined(__AVX2__)
using HalfRegister = __m128i;
#endif

#ifdef __AVX512BF16__
// The instructions that round to bfloat16 would turn these lanes into 0.
DYRELU_INLINE __mmask16 subnormals(Vector<float> wide) {
  return _mm512_fpclass_ps_mask(wide, 0x20);
}
#endif

template <>
struct Convert<BFloat16> {
  using V = Vector<float>;
  using Halves = Stored<BFloat16>;

  static DYRELU_INLINE V widen(Halves stored) {
#if defined(__AVX512F__)  // one shuffle, in place of an extension and a shift
    const auto sources = __m512i(__builtin_convertvector(lane_numbers<float>(), Bits<float>) << 16);
    return V(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, sources,
                                            _mm512_castsi256_si512(__m256i(stored))));
#elif defined(__AVX2__)  // GCC would convert in two halves
    return V(Bits<float>(_mm256_cvtepu16_epi32(__m128i(stored))) << 16);
#else
    return V(__builtin_convertvector(stored, Bits<float>) << 16);
#endif
  }

  static DYRELU_INLINE Halves narrow(V wide) {
#ifdef __AVX512BF16__
    if (__builtin_expect(!subnormals(wide), 1)) return Halves(_mm512_cvtneps_pbh(wide));
#endif
    const Bits<float> bits = Bits<float>(wide);
    const Bits<float> to_even = bits + 0x7fff + ((bits >> 16) & 1);
    const Bits<float> rounded = (wide == wide ? to_even : ~Bits<float>{}) >> 16;
#if defined(__AVX512F__)
    return Halves(_mm512_cvtepi32_epi16(__m512i(rounded)));
#elif defined(__AVX2__)
    return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(rounded)),
                                   _mm256_extracti128_si256(__m256i(rounded), 1)));
#else
    return __builtin_convertvector(rounded, Halves);
#endif
  }
};

template <>
struct Convert<Float16> {
  using V = Vector<float>;
  using Halves = Stored<Float16>;

#if defined(DYRELU_X86)
  static DYRELU_INLINE V widen(Halves stored) { return DYRELU_X86(cvtph_ps)(HalfRegister(stored)); }
  static DYRELU_INLINE Halves narrow(V wide) {
    return Halves(DYRELU_X86(cvtps_ph)(wide, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__aarch64__)
  static DYRELU_INLINE V widen(Halves stored) { return vcvt_f32_f16(float16x4_t(stored)); }
  static DYRELU_INLINE Halves narrow(V wide) { return Halves(vcvt_f16_f32(wide)); }
#else
  static V widen(Halves stored) {
    V wide;
    for (int i = 0; i < kLanes<float>; ++i) wide[i] = c10::Half(stored[i], c10::Half::from_bits());
    return wide;
  }
  static Halves narrow(V wide) {
    Halves stored;
    for (int i = 0; i < kLanes<float>; ++i) stored[i] = c10::Half(wide[i]).x;
    return stored;
  }
#endif
};

#ifdef DYRELU_X86
constexpr bool kCanStream = true;
#else
constexpr bool kCanStream = false;
#endif

// A count of lanes that is known to be all of them.
struct AllLanes {
  bool streamed = false;  // an aligned store that goes past the caches, without reading its line
};

template <class T>
DYRELU_INLINE Vector<Wide<T>> load(const T* from, AllLanes) {
  Stored<T> stored;
  std::memcpy(&stored, from, sizeof stored);
  return Convert<T>::widen(stored);
}

template <class T>
DYRELU_INLINE void write(T* to, Stored<T> stored, [[maybe_unused]] AllLanes lanes) {
#ifdef DYRELU_X86
  if (lanes.streamed) {
    if constexpr (sizeof stored == 16) _mm_stream_si128((__m128i*)to, __m128i(stored));
    if constexpr (sizeof stored == 32) _mm256_stream_si256((__m256i*)to, __m256i(stored));
#ifdef __AVX512F__
    if constexpr (sizeof stored == 64) _mm512_stream_si512((__m512i*)to, __m512i(stored));
#endif
    return;
  }
#endif
  std::memcpy(to, &stored, sizeof stored);
}

// Other threads see streamed stores only after this.
DYRELU_INLINE void finish_streaming() {
#ifdef DYRELU_X86
  _mm_sfence();
#endif
}

template <class T>
DYRELU_INLINE void store(T* to, Vector<Wide<T>> wide, AllLanes lanes) {
  write(to, Convert<T>::narrow(wide), lanes);
}

// These touch the first `count` elements only; the other lanes load as 0.
#ifdef __AVX512F__
template <class T>
DYRELU_INLINE Vector<Wide<T>> load(const T* from, int count) {
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 2) {
    return Convert<T>::widen(Stored<T>(_mm256_maskz_loadu_epi16(mask, from)));
  } else if constexpr (sizeof(T) == 4) {
    return _mm512_maskz_loadu_ps(mask, from);
  } else {
    return _mm512_maskz_loadu_pd(mask, from);
  }
}

template <class T>
DYRELU_INLINE void store(T* to, Vector<Wide<T>> wide, int count) {
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 2) {
    _mm256_mask_storeu_epi16(to, mask, __m256i(Convert<T>::narrow(wide)));
  } else if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_ps(to, mask, wide);
  } else {
    _mm512_mask_storeu_pd(to, mask, wide);
  }
}
#else
template <class T>
DYRELU_INLINE Vector<Wide<T>> load(const T* from, int count) {
  if (__builtin_expect(count == kLanes<Wide<T>>, 1)) return load(from, AllLanes{});
  Stored<T> stored{};
  std::memcpy(&stored, from, count * sizeof(T));
  return Convert<T>::widen(stored);
}

template <class T>
DYRELU_INLINE void store(T* to, Vector<Wide<T>> wide, int count) {
  if (__builtin_expect(count == kLanes<Wide<T>>, 1)) return store(to, wide, AllLanes{});
  const Stored<T> stored = Convert<T>::narrow(wide);
  std::memcpy(to, &stored, count * sizeof(T));
}
#endif

// Calls visit(at, count) on each vector from `at` to `end`. Only the last may be partial.
template <class W, class Visitor>
DYRELU_INLINE void for_each_vector(int64_t at, int64_t end, Visitor visit) {
  for (; at + kLanes<W> <= end; at += kLanes<W>) visit(at, AllLanes{});
  if (at < end) visit(at, int(end - at));
}

// How many vectors it pays to store at once.
template <class T>
constexpr int kStoredTogether = 1;

// Stores kCount vectors, `step` elements apart.
template <int kCount, class T, class Count>
DYRELU_INLINE void store_group(T* to, int64_t step, const Vector<Wide<T>>* wide, Count count) {
  DYRELU_UNROLL
  for (int i = 0; i < kCount; ++i) store(to + i * step, wide[i], count);
}

#ifdef __AVX512BF16__  // one test and one conversion serve two vectors
template <>
inline constexpr int kStoredTogether<BFloat16> = 2;

template <>
DYRELU_INLINE void store_group<2>(BFloat16* to, int64_t step, const Vector<float>* wide,
                                  AllLanes all) {
  if (__builtin_expect(_kortestz_mask16_u8(subnormals(wide[0]), subnormals(wide[1])), 1)) {
    const auto both = __m512i(_mm512_cvtne2ps_pbh(wide[1], wide[0]));
    write(to, Stored<BFloat16>(_mm512_castsi512_si256(both)), all);
    write(to + step, Stored<BFloat16>(_mm512_extracti64x4_epi64(both, 1)), all);
  } else {
    store(to, wide[0], all);
    store(to + step, wide[1], all);
  }
}
#endif

// The entries `stride` apart, in the first `count` lanes; the others load as 0.
template <class W>
DYRELU_INLINE Vector<W> gather(const W* from, int stride, int count) {
  Vector<W> entries{};
#ifdef __AVX512F__  // strides are short, so whole loads and shuffles beat the gather instruction
  if constexpr (sizeof(W) == 4) {
    const auto indices = __m512i(__builtin_convertvector(lane_numbers<W>(), Bits<W>) * stride);
    const int extent = (count - 1) * stride + 1;
    for (int at = 0; at < extent; at += kLanes<W>) {
      const __mmask16 from_here = _mm512_cmpge_epi32_mask(indices, _mm512_set1_epi32(at));
      const Vector<W> some = load(from + at, std::min(kLanes<W>, extent - at));
      entries = _mm512_mask_permutexvar_ps(entries, from_here, indices, some);
    }
    return _mm512_maskz_mov_ps((1u << count) - 1, entries);
  }
#endif
  for (int lane = 0; lane < count; ++lane) entries[lane] = from[lane * stride];
  return entries;
}

constexpr size_t kCacheLineBytes = 64;

template <bool kForWriting = false>
DYRELU_INLINE void prefetch(const void* base, int64_t bytes_ahead) {
  // As an integer, since the address may lie past the tensor's end.
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + bytes_ahead), kForWriting);
}

// A run of elements as `whole` vectors and, if some are left, a tail. The tail ends where the run
// ends and overlaps its neighbour, so only a run shorter than a vector needs a partial load.
template <class W>
struct VectorSpan {
  int whole, tail_start, tail_count;
  bool has_tail;
  Vector<W> tail_is_new;  // positive in the lanes that hold an element no whole vector has

  explicit DYRELU_INLINE VectorSpan(int length)
      : whole(length / kLanes<W>),
        tail_start(whole ? length - kLanes<W> : 0),
        tail_count(whole ? kLanes<W> : length),
        has_tail(length % kLanes<W> != 0),
        tail_is_new(whole ? lane_numbers<W>() - W(whole * kLanes<W> - tail_start - 1)
                          : W(length) - lane_numbers<W>()) {}

  DYRELU_INLINE int vectors() const { return whole + has_tail; }
  DYRELU_INLINE int start(int v) const { return v < whole ? v * kLanes<W> : tail_start; }

  // Calls visit(vector, its first element, its count of lanes).
  template <class Visitor>
  DYRELU_INLINE void for_each(Visitor visit, AllLanes all = {}) const {
    for (int v = 0; v < whole; ++v) visit(v, v * kLanes<W>, all);
    if (has_tail) visit(whole, tail_start, tail_count);
  }

  // Calls visit(vector, lane, element).
  template <class Visitor>
  DYRELU_INLINE void for_each_lane(Visitor visit) const {
    for (int v = 0; v < vectors(); ++v) {
      DYRELU_NO_UNROLL
      for (int lane = 0; lane < tail_count; ++lane) visit(v, lane, start(v) + lane);
    }
  }
};

}  // namespace dyrelu::cpu
