// What every step of one native call shares: its input, its device and its kernels.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "ops/kernels.h"
#include "ops/layout.h"

namespace dyrelu::ops {

class Context {
 public:
  const Backend& backend;
  const Library& library;
  const DType dtype;

 private:
  const c10::DeviceGuard device_guard_;
  const at::TensorOptions wide_;

 public:
  const Tensor x;  // laid out so that the loops can run over it
  const Shape shape;

  Context(const Kernels& kernels, const Tensor& input, Indexing indexing)
      : backend(kernels.backend),
        library(kernels.library),
        dtype(check_input(kernels, input)),
        device_guard_(input.device()),
        wide_(input.options().dtype(dtype == DType::kFloat64 ? at::kDouble : at::kFloat)),
        x(runnable(input, indexing)),
        shape(shape_of(x, indexing)) {}

  // A new tensor in the type of the arithmetic.
  Tensor empty(at::IntArrayRef sizes) const { return with_huge_pages(at::empty(sizes, wide_)); }

  void allocate(Arena& arena) const {
    if (arena.size() > 0) arena.buffer = empty({arena.size()});
  }

  // A small input, contiguous and in the type of the arithmetic.
  Tensor widened(const char* name, const Tensor& t, at::IntArrayRef sizes) const {
    check_beside(x, name, t, sizes);
    const bool ready = t.dtype() == wide_.dtype() && t.is_contiguous() && !t.is_neg();
    return ready ? t : empty(sizes).copy_(t);
  }
  Tensor widened(const char* name, const OptionalTensor& t, at::IntArrayRef sizes) const {
    return t ? widened(name, *t, sizes) : Tensor();
  }

  // A sweep over x, for the caller to complete.
  Sweep sweep() const {
    Sweep s;
    s.dtype = dtype;
    s.shape = shape;
    s.x = x.const_data_ptr();
    s.tensor_bytes = x.nbytes();
    s.pooling.per_position = 1.0 / shape.positions;
    return s;
  }

  void reduce(const Reduction& step) const { backend.reduce(step, dtype); }

  void multiply(const Products& products) const { backend.multiply(products, dtype); }

  void add_up(const PartialSums& partial) const {
    if (partial.position_sums.sums) reduce(partial.position_sums);
    if (partial.sums.sums) reduce(partial.sums);
  }

 private:
  static DType check_input(const Kernels& kernels, const Tensor& x) {
    TORCH_CHECK_TYPE(checked_dtype("x", x) == kernels.library.dtype,
                     "these kernels are not for x's dtype, ", x.dtype());
    TORCH_CHECK_VALUE(x.device().type() == kernels.device_type,
                      "these kernels are not for x's device, ", x.device());
    return kernels.library.dtype;
  }
};

// Holds the parts of sums until it goes out of scope.
class Scratch final : public Workspace {
 public:
  explicit Scratch(const Context& context) : context_(context) {}

  Array allocate(int64_t wide_numbers) override {
    return output_array(tensors_.emplace_back(context_.empty({wide_numbers})));
  }

 private:
  const Context& context_;
  c10::SmallVector<Tensor, 4> tensors_;
};

}  // namespace dyrelu::ops
