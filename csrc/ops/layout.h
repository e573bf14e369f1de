// How the loops see a tensor, and the copies for one that they cannot run over.
#pragma once

#include <ATen/ops/empty_like.h>

#include "ops/memory.h"

namespace dyrelu::ops {

// What an op's parameters are indexed by. The less, the more freely its loops can run.
enum class Indexing { kNone, kByChannel, kBySampleAndChannel };

// Whether dimension 1 is innermost and the others follow in order.
inline bool is_channels_last(const Tensor& t) {
  if (t.dim() < 2 || t.size(1) == 1 || t.stride(1) != 1) return false;
  int64_t expected = t.size(1);
  for (int64_t d = t.dim() - 1; d >= 0; --d) {
    if (d == 1) continue;
    if (t.size(d) != 1 && t.stride(d) != expected) return false;
    expected *= t.size(d);
  }
  return true;
}

// x itself if the loops can run over it, else a copy that is as close to its layout as they can.
inline Tensor runnable(const Tensor& x, Indexing indexing) {
  TORCH_CHECK_VALUE(x.numel() > 0, "x must not be empty, got shape ", x.sizes());
  TORCH_CHECK_VALUE(indexing == Indexing::kNone || x.dim() >= 2,
                    "x must have shape (N, C, *spatial), got ", x.sizes());
  const auto is_runnable = [indexing](const Tensor& t) {
    return indexing == Indexing::kNone ? t.is_non_overlapping_and_dense()
                                       : t.is_contiguous() || is_channels_last(t);
  };
  if (is_runnable(x) && !x.is_neg()) return x;
  Tensor copy = at::empty_like(x);
  if (!is_runnable(copy)) copy = at::empty(x.sizes(), x.options());
  return with_huge_pages(copy).copy_(x);
}

// Of a runnable x. Dimensions that no parameter tells apart are merged where memory allows.
inline Shape shape_of(const Tensor& x, Indexing indexing) {
  if (indexing == Indexing::kNone) return {1, 1, x.numel(), false};
  const int64_t samples = x.size(0), channels = x.size(1);
  Shape shape{samples, channels, x.numel() / (samples * channels), is_channels_last(x)};
  if (indexing == Indexing::kByChannel && (shape.channels_last || channels == 1)) {
    shape.positions *= std::exchange(shape.samples, 1);
  }
  return shape;
}

// A tensor of x's shape and dtype, such as the output's gradient, laid out as the runnable x is.
inline Tensor laid_out_like(const Tensor& x, const char* name, Tensor t) {
  // Autograd itself makes these two kinds, after sgn and after a sparse embedding.
  if (t._is_zerotensor()) t = at::empty(t.sizes(), t.options()).zero_();
  if (t.is_sparse()) t = t.to_dense();
  check_beside(x, name, t, x.sizes());
  TORCH_CHECK_TYPE(t.dtype() == x.dtype(), name, " must have x's dtype, ", x.dtype(), ", got ",
                   t.dtype());
  bool ready = !t.is_neg();
  for (int64_t d = 0; d < x.dim(); ++d) ready &= x.size(d) == 1 || t.stride(d) == x.stride(d);
  return ready ? t : empty_as(x).copy_(t);
}

}  // namespace dyrelu::ops
