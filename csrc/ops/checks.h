// What a tensor must be for a kernel to read it safely. The Python side words most refusals better.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

#include "math/tensors.h"

namespace dyrelu::ops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Anything else has no memory of its own that a kernel could read.
inline void check_dense(const char* name, const Tensor& t) {
  TORCH_CHECK_TYPE(t.defined(), name, " must be a tensor, got None");
  TORCH_CHECK_TYPE(t.layout() == at::kStrided && !t.is_nested() && t.has_storage() &&
                       !t.key_set().has_any(c10::python_ks) && !t._is_zerotensor() &&
                       !t.key_set().has(c10::DispatchKey::Functionalize),
                   name, " must be an ordinary dense tensor, got ", t.toString());
  TORCH_CHECK_VALUE(t.numel() == 0 || t.storage().nbytes() >= at::detail::computeStorageNbytes(
                                                                  t.sizes(), t.strides(),
                                                                  t.itemsize(), t.storage_offset()),
                    name, " has a storage too small for its shape ", t.sizes());
}

inline DType checked_dtype(const char* name, const Tensor& t) {
  check_dense(name, t);
  switch (t.scalar_type()) {
    case at::kFloat:
      return DType::kFloat32;
    case at::kDouble:
      return DType::kFloat64;
    case at::kHalf:
      return DType::kFloat16;
    case at::kBFloat16:
      return DType::kBFloat16;
    default:
      TORCH_CHECK_TYPE(false, name, " must be float32, float16, bfloat16 or float64, got ",
                       t.scalar_type());
  }
}

inline void check_beside(const Tensor& x, const char* name, const Tensor& t,
                         at::IntArrayRef sizes) {
  checked_dtype(name, t);
  TORCH_CHECK_VALUE(t.device() == x.device(), name, " must be on x's device, ", x.device(),
                    ", got ", t.device());
  TORCH_CHECK_VALUE(t.sizes() == sizes, name, " must have shape ", sizes, ", got ", t.sizes());
}

inline void check_feature_map(const Tensor& x) {
  TORCH_CHECK_VALUE(x.dim() <= 5, "x must have 0 to 3 spatial dimensions, got shape ", x.sizes());
}

}  // namespace dyrelu::ops
