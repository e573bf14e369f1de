// The tensors of one native call: checks them, lays them out and allocates more.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "math/backend.h"

namespace dyrelu::ops {

using at::Tensor;
using Tensors = std::vector<Tensor>;

inline Array array(const Tensor& t) { return {t.defined() ? t.mutable_data_ptr() : nullptr}; }
inline Array input_array(const Tensor& t) {
  return {t.defined() ? const_cast<void*>(t.const_data_ptr()) : nullptr};
}

inline DType dtype_of(const char* name, const Tensor& t) {
  TORCH_CHECK_TYPE(t.defined(), name, " must be a tensor, got None");
  // Anything else has no memory of its own that a kernel could read.
  TORCH_CHECK_TYPE(t.layout() == at::kStrided && !t.is_nested() && t.has_storage() &&
                       !t.key_set().has_any(c10::python_ks) && !t._is_zerotensor() &&
                       !t.key_set().has(c10::DispatchKey::Functionalize),
                   name, " must be an ordinary dense tensor, got ", t.toString());
  TORCH_CHECK_VALUE(t.numel() == 0 || t.storage().nbytes() >= at::detail::computeStorageNbytes(
                                                                  t.sizes(), t.strides(),
                                                                  t.itemsize(), t.storage_offset()),
                    name, " has a storage too small for its shape ", t.sizes());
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

// Faulting in a large output 4 KB at a time takes several times as long as filling it.
inline Tensor with_huge_pages(Tensor t) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (t.is_cpu() && t.nbytes() >= 2 * kHugePage) {
    const auto begin = reinterpret_cast<uintptr_t>(t.const_data_ptr());
    const uintptr_t first = (begin + kHugePage - 1) & -kHugePage;
    madvise(reinterpret_cast<void*>(first), ((begin + t.nbytes()) & -kHugePage) - first,
            MADV_HUGEPAGE);
  }
#endif
  return t;
}

// What an op's parameters vary with. The less, the more freely its loops can run.
enum class Varies { kNever, kByChannel, kBySampleAndChannel };

class Frame {
 public:
  Frame(const Backend& backend, const Tensor& input, Varies varies)
      : backend_(backend),
        dtype_(dtype_of("x", input)),
        wide_(input.options().dtype(dtype_ == DType::kFloat64 ? at::kDouble : at::kFloat)),
        device_guard_(input.device()),
        x_(dense(input, varies)) {
    if (varies == Varies::kNever) {
      shape_ = {1, 1, x_.numel(), false};
      return;
    }
    const int64_t samples = x_.size(0), channels = x_.size(1);
    shape_ = {samples, channels, x_.numel() / (samples * channels), is_channels_last(x_)};
    if (varies == Varies::kByChannel && (shape_.channels_last || channels == 1)) {
      shape_.positions *= std::exchange(shape_.samples, 1);
    }
  }

  const Tensor& x() const { return x_; }
  const Shape& shape() const { return shape_; }

  void check(const char* name, const Tensor& t) const {
    dtype_of(name, t);
    TORCH_CHECK_VALUE(t.device() == x_.device(), name, " must be on x's device, ", x_.device(),
                      ", got ", t.device());
  }
  void check(const char* name, const Tensor& t, at::IntArrayRef sizes) const {
    check(name, t);
    TORCH_CHECK_VALUE(t.sizes() == sizes, name, " must have shape ", sizes, ", got ", t.sizes());
  }

  // A small input as a contiguous table in the type of the arithmetic.
  Tensor widened(const char* name, const Tensor& t, at::IntArrayRef sizes) const {
    check(name, t, sizes);
    const bool ready = t.dtype() == wide_.dtype() && t.is_contiguous() && !t.is_neg();
    return ready ? t : table(sizes).copy_(t);
  }

  Tensor table(at::IntArrayRef sizes) const { return with_huge_pages(at::empty(sizes, wide_)); }

  Tensor empty_like_x() const {
    return with_huge_pages(at::empty_strided(x_.sizes(), x_.strides(), x_.options()));
  }

  // The output's gradient, laid out as x is.
  Tensor conformed(Tensor grad) const {
    // Autograd itself makes these two kinds, after sgn and after a sparse embedding.
    if (grad._is_zerotensor()) grad = at::empty(grad.sizes(), grad.options()).zero_();
    if (grad.is_sparse()) grad = grad.to_dense();
    check("the gradient", grad, x_.sizes());
    TORCH_CHECK_TYPE(grad.dtype() == x_.dtype(), "the gradient must have x's dtype, ", x_.dtype(),
                     ", got ", grad.dtype());
    bool ready = !grad.is_neg();
    for (int64_t d = 0; d < x_.dim(); ++d) {
      ready &= x_.size(d) == 1 || grad.stride(d) == x_.stride(d);
    }
    return ready ? grad : empty_like_x().copy_(grad);
  }

  // A sweep over x, for the caller to complete.
  Sweep sweep(Pass pass) const {
    Sweep s;
    s.pass = pass;
    s.dtype = dtype_;
    s.shape = shape_;
    s.x = x_.const_data_ptr();
    s.tensor_bytes = x_.nbytes();
    s.per_position = 1.0 / shape_.positions;
    return s;
  }

  void run(const Sweep& s) const {
    run(s, [&](const SumParts& sums) {
      if (sums.sums) run(sums);
    });
  }
  // Leaves it to finish(fold) to add up the sums over positions, which may save a launch.
  template <class Finish>
  void run(const Sweep& s, Finish finish) const {
    Scratch scratch(*this);
    const Unsummed unsummed = backend_.sweep(s, scratch);
    if (unsummed.position_sums.sums) run(unsummed.position_sums);
    finish(unsummed.sums);
  }
  void run(const Softmax& softmax) const { backend_.softmax(softmax, dtype_); }
  void run(const Fold& fold) const { backend_.fold(fold, dtype_); }
  void run(const Product& product) const { backend_.multiply(product, dtype_); }

  // A long sum also goes to ATen, which takes it in blocks and so keeps more of its accuracy.
  bool is_small(const Product& p) const {
    return p.depth <= 8192 && p.rows * p.columns * p.depth <= backend_.small_product;
  }

  // Calls visit(first, count) on blocks of samples, for a chain of steps that reads `streams`
  // tensors like x twice, and `shared_bytes` once in each block. Where the samples go round, each
  // thread takes blocks through the whole chain alone: no barriers, and the second reading is from
  // cache.
  template <class Visitor>
  void for_each_block(int64_t streams, int64_t shared_bytes, Visitor visit) const {
    const int64_t samples = shape_.samples, threads = at::get_num_threads();
    const int64_t sample_bytes = streams * x_.nbytes() / samples,
                  share = ceil_div(samples, threads);
    const int64_t block_bytes = std::max(backend_.block_bytes, 4 * shared_bytes);
    const bool balanced = share * threads <= samples + samples / 8;
    if (!backend_.block_bytes || !balanced || 2 * share * sample_bytes < block_bytes) {
      return visit(0, samples);
    }
    const int64_t size = std::max<int64_t>(block_bytes / sample_bytes, 1);
    const at::ThreadLocalState state;
    at::parallel_for(0, samples, 1, [&](int64_t first, int64_t last) {
      const at::ThreadLocalStateGuard guard(state);
      for (const int64_t count = even_run(last - first, size); first < last; first += count) {
        visit(first, std::min(count, last - first));
      }
    });
  }

 private:
  struct Scratch final : Workspace {
    const Frame& frame;
    Tensors tables;

    explicit Scratch(const Frame& frame) : frame(frame) {}
    Array allocate(int64_t wide_numbers) override {
      return array(tables.emplace_back(frame.table({wide_numbers})));
    }
  };

  // x itself if the loops can run over it, else a copy that is as close to its layout as they can.
  static Tensor dense(const Tensor& x, Varies varies) {
    TORCH_CHECK_VALUE(x.numel() > 0, "x must not be empty, got shape ", x.sizes());
    TORCH_CHECK_VALUE(varies == Varies::kNever || x.dim() >= 2,
                      "x must have shape (N, C, *spatial), got ", x.sizes());
    TORCH_CHECK_VALUE(varies != Varies::kBySampleAndChannel || x.dim() <= 5,
                      "x must have 0 to 3 spatial dimensions, got shape ", x.sizes());
    const auto is_runnable = [varies](const Tensor& t) {
      return varies == Varies::kNever ? t.is_non_overlapping_and_dense()
                                      : t.is_contiguous() || is_channels_last(t);
    };
    if (is_runnable(x) && !x.is_neg()) return x;
    Tensor copy = at::empty_like(x);
    if (!is_runnable(copy)) copy = at::empty(x.sizes(), x.options());
    return with_huge_pages(copy).copy_(x);
  }

  const Backend& backend_;
  const DType dtype_;
  const at::TensorOptions wide_;
  const c10::DeviceGuard device_guard_;
  const Tensor x_;
  Shape shape_;
};

}  // namespace dyrelu::ops
