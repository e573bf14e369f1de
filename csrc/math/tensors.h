// How kernels see memory: one large tensor's shape, and the small tables beside it.
#pragma once

#include "math/number.h"

namespace dyrelu {

// A dense tensor seen as (samples, channels, positions).
struct Shape {
  int64_t samples = 0, channels = 0, positions = 0;
  bool channels_last = false;

  DYRELU_INLINE int64_t elements() const { return samples * channels * positions; }
};

// Consecutive samples.
struct SampleRange {
  int64_t first, count;
};

// A pointer to Wide<T> numbers, where T is the large tensor's element type. It may be null.
struct Array {
  void* data = nullptr;

  template <class W>
  DYRELU_INLINE W* as() const {
    return static_cast<W*>(data);
  }
  DYRELU_INLINE explicit operator bool() const { return data != nullptr; }

  Array advanced(int64_t numbers, DType dtype) const {
    return {data ? as<char>() + numbers * wide_bytes(dtype) : nullptr};
  }
};

// Of a table by (sample, channel). A stride of 0 broadcasts.
struct Strides {
  int64_t sample = 0, channel = 0;

  DYRELU_INLINE int64_t index(int64_t n, int64_t c) const { return n * sample + c * channel; }
};

// Several numbers for each channel, or for each (sample, channel), each kind in a plane of its own.
struct Planes {
  Array values;
  int64_t plane_stride = 0, sample_stride = 0;

  DYRELU_INLINE Strides strides() const { return {sample_stride, 1}; }

  template <class W>
  DYRELU_INLINE W* plane(int index) const {
    return values.as<W>() + index * plane_stride;
  }
  template <class W>
  DYRELU_INLINE W& at(int index, int64_t n, int64_t c) const {
    return plane<W>(index)[n * sample_stride + c];
  }

  Planes from_sample(int64_t first, DType dtype) const {
    return {values.advanced(first * sample_stride, dtype), plane_stride, sample_stride};
  }
};

// Reads the tables' entries for one (sample, channel) into every lane of V.
template <class V>
struct ChannelReader {
  int64_t n, c;

  DYRELU_INLINE V operator()(const typename Math<V>::Scalar* table, Strides strides) const {
    return Math<V>::splat(table[strides.index(n, c)]);
  }
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The size of the fewest equal chunks, none above `limit`, that cover `total`.
constexpr int64_t even_chunk(int64_t total, int64_t limit) {
  return ceil_div(total, ceil_div(total, limit));
}

}  // namespace dyrelu
