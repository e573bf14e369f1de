// The memory of a native call: large outputs, and small tables that share one allocation.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "ops/checks.h"

namespace dyrelu::ops {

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

// A new tensor with the very strides of `t`, which is dense.
inline Tensor empty_as(const Tensor& t) {
  return with_huge_pages(at::empty_strided(t.sizes(), t.strides(), t.options()));
}

// Null for an undefined tensor. Asking for a mutable pointer would copy a copy-on-write tensor.
inline Array output_array(const Tensor& t) {
  return {t.defined() ? t.mutable_data_ptr() : nullptr};
}
inline Array input_array(const Tensor& t) {
  return {t.defined() ? const_cast<void*>(t.const_data_ptr()) : nullptr};
}

// A contiguous matrix within a tensor. Unlike a view, it costs nothing to make.
struct Table {
  const Tensor* buffer = nullptr;
  int64_t offset = 0, rows = 0, columns = 0;

  explicit operator bool() const { return columns > 0; }

  Table slice(SampleRange range) const {
    return {buffer, offset + range.first * columns, range.count, columns};
  }
  Array array() const {
    return {*this ? input_array(*buffer).as<char>() + offset * buffer->itemsize() : nullptr};
  }
  Tensor view() const {
    return buffer->as_strided({rows, columns}, {columns, 1}, buffer->storage_offset() + offset);
  }
};

// Tables that lie one after another in `buffer`, which is set once all have been reserved.
class Arena {
 public:
  // Each table starts at a multiple of `alignment` numbers.
  explicit Arena(int64_t alignment) : alignment_(alignment) {}
  Arena(const Arena&) = delete;

  Table reserve(int64_t rows, int64_t columns) {
    const int64_t offset = size_;
    size_ += ceil_div(rows * columns, alignment_) * alignment_;
    return {&buffer, offset, rows, columns};
  }
  int64_t size() const { return size_; }

  Tensor buffer;

 private:
  const int64_t alignment_;
  int64_t size_ = 0;
};

}  // namespace dyrelu::ops
