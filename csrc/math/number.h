// Element types, and the few primitives in which a CPU vector differs from a CUDA scalar.
// Everything else in math/ uses only operators, which both have.
#pragma once

#include <math.h>

#include <cfloat>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define DYRELU_INLINE __host__ __device__ __forceinline__
#define DYRELU_DEVICE_INLINE __device__ __forceinline__
#define DYRELU_UNROLL _Pragma("unroll")
#define DYRELU_NO_UNROLL _Pragma("unroll 1")
#else
#define DYRELU_INLINE inline __attribute__((always_inline))
#define DYRELU_DEVICE_INLINE DYRELU_INLINE
#define DYRELU_UNROLL _Pragma("GCC unroll 32")
#define DYRELU_NO_UNROLL _Pragma("GCC unroll 1")
#endif

namespace dyrelu {

enum class DType { kFloat32, kFloat64, kFloat16, kBFloat16 };

// Storage only: each back end converts these in its own way.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// The type in which elements stored as T are computed and summed.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, float>     ? DType::kFloat32
                           : std::is_same_v<T, double>  ? DType::kFloat64
                           : std::is_same_v<T, Float16> ? DType::kFloat16
                                                        : DType::kBFloat16;

constexpr int64_t element_bytes(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : (dtype == DType::kFloat32 ? 4 : 2);
}
constexpr int64_t wide_bytes(DType dtype) { return dtype == DType::kFloat64 ? 8 : 4; }

// These call visit() with a value of the element type, or of its wide type.
template <class Visitor>
auto visit_dtype(DType dtype, Visitor visit) {
  if (dtype == DType::kFloat32) return visit(float{});
  if (dtype == DType::kFloat64) return visit(double{});
  return dtype == DType::kFloat16 ? visit(Float16{}) : visit(BFloat16{});
}
template <class Visitor>
void visit_wide(DType dtype, Visitor visit) {
  dtype == DType::kFloat64 ? visit(double{}) : visit(float{});
}

// A constant in both precisions, so that a float kernel runs no double instruction.
struct Number {
  float as_float = 0;
  double as_double = 0;

  Number() = default;
  Number(double value) : as_float(static_cast<float>(value)), as_double(value) {}

  template <class W>
  DYRELU_INLINE W as() const {
    return std::is_same_v<W, float> ? W(as_float) : W(as_double);
  }
};

constexpr double kLn2 = 0.693147180559945309417, kLog2E = 1 / kLn2;

template <class V>
struct Exponential {
  V value;
  V minus_one;  // accurate near 0, where value - 1 is not
};

// The scalar primitives. cpu/simd.h specialises this for vectors.
template <class V, class = void>
struct Math {
  using Scalar = V;
  static constexpr bool kFloat = std::is_same_v<V, float>;

  static DYRELU_INLINE V splat(V x) { return x; }
  static DYRELU_INLINE V fma(V a, V b, V c) { return kFloat ? ::fmaf(a, b, c) : ::fma(a, b, c); }
  static DYRELU_INLINE V abs(V x) { return kFloat ? ::fabsf(x) : ::fabs(x); }
  static DYRELU_INLINE V at_least(V x, V low) { return x < low ? low : x; }
  static DYRELU_INLINE V at_most(V x, V high) { return x > high ? high : x; }

  // In float32 these two are one GPU instruction each, good to 2 ulp, with subnormals as 0. The
  // library's forms take ten more, which half types at the memory limit cannot afford.
  static DYRELU_INLINE V reciprocal(V x) {
#ifdef __CUDA_ARCH__
    if constexpr (kFloat) {
      asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
      return x;
    }
#endif
    return 1 / x;
  }

  static DYRELU_INLINE Exponential<V> exp2(V x) {
    if constexpr (kFloat) {
      float power = x;
#ifdef __CUDA_ARCH__
      asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
#else
      power = ::exp2f(power);
#endif
      return {power, ::expm1f(x * float(kLn2))};
    } else {
      return {::exp2(x), ::expm1(x * kLn2)};
    }
  }
};

template <class V>
DYRELU_INLINE V constant(double value) {
  return Math<V>::splat(static_cast<typename Math<V>::Scalar>(value));
}

template <class V>
DYRELU_INLINE V broadcast(const Number& number) {
  return Math<V>::splat(number.as<typename Math<V>::Scalar>());
}

// The build forbids the compiler to fuse on its own. So a formula gives the same bits in every
// kernel, and forward and backward agree on which piece wins.
template <class V>
DYRELU_INLINE V mul_add(V a, V b, V c) {
  return Math<V>::fma(a, b, c);
}

// Unlike fmin and fmax, this keeps a NaN.
template <class V>
DYRELU_INLINE V clamp(V x, double low, double high) {
  return Math<V>::at_most(Math<V>::at_least(x, constant<V>(low)), constant<V>(high));
}

// x with each infinity replaced by the largest number, so that its product with 0 is 0.
template <class V>
DYRELU_INLINE V bounded(V x) {
  constexpr double kLargest = sizeof(typename Math<V>::Scalar) == 4 ? FLT_MAX : DBL_MAX;
  return clamp(x, -kLargest, kLargest);
}

// The length to declare for an array of `count` numbers, since C++ has no arrays of length 0.
constexpr DYRELU_INLINE int at_least_one(int count) { return count > 0 ? count : 1; }

}  // namespace dyrelu
