// Small matrix products. At these sizes BLAS spends much of its time packing the operands.
#pragma once

#include <algorithm>

#include "backend/product.h"
#include "cpu/memory.h"

namespace dyrelu::cpu {

// One tile of the output, whose totals fill half the vector registers.
template <class W>
class ProductTile {
 public:
  static constexpr int kRows = kVectorBytes == 64 ? 8 : 4, kVectors = 2;
  static constexpr int kColumns = kVectors * kLanes<W>;

  ProductTile(const Product& p, int64_t row, int64_t column)
      : p_(p),
        row_(row),
        column_(column),
        rows_(int(std::min<int64_t>(kRows, p.rows - row))),
        columns_(int(std::min<int64_t>(kColumns, p.columns - column))) {
    // Past the edge the last row is computed again, and not stored.
    for (int r = 0; r < kRows; ++r) {
      left_[r] = p.left.values.as<W>() + (row + std::min(r, rows_ - 1)) * p.left.stride;
    }
  }

  void run() {
    const auto with_count = [&](auto use) {
      columns_ == kColumns ? use([](int) { return AllLanes{}; })
                           : use([&](int v) { return lanes_in(v); });
    };
    if (p_.depth == 0) return with_count([&](auto count) { finish(count); });
    if (p_.right.stride == 1) {
      with_count([&](auto count) {
        rows_ <= 2 ? multiply_across_columns<2>(count) : multiply_across_columns<kRows>(count);
      });
    } else if (rows_ == 1) {
      multiply_along_depth<1, kRows>(0);
    } else {
      for (int r = 0; r < rows_; r += 4) multiply_along_depth<4, kRows / 2>(r);
    }
    with_count([&](auto count) { finish(count); });
  }

 private:
  using V = Vector<W>;

  int lanes_in(int v) const { return std::clamp(columns_ - v * kLanes<W>, 0, kLanes<W>); }

  template <int kHeight, class Count>
  void multiply_across_columns(Count count) {
    V totals[kHeight][kVectors] = {};
    const W* right = p_.right.values.as<W>() + column_;
    for (int64_t k = 0; k < p_.depth; ++k, right += p_.right.depth_stride) {
      DYRELU_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const V b = load(right + v * kLanes<W>, count(v));
        DYRELU_UNROLL
        for (int r = 0; r < kHeight; ++r) {
          totals[r][v] =
              mul_add(Math<V>::splat(left_[r][k * p_.left.depth_stride]), b, totals[r][v]);
        }
      }
    }
    DYRELU_UNROLL
    for (int i = 0; i < kHeight * kVectors; ++i) {
      store(&totals_[i / kVectors][i % kVectors * kLanes<W>], totals[i / kVectors][i % kVectors],
            AllLanes{});
    }
  }

  // Dot products, of kHeight rows with kWidth columns at a time.
  template <int kHeight, int kWidth>
  void multiply_along_depth(int top) {
    static_assert(kColumns % kWidth == 0);
    for (int first = 0; first < columns_; first += kWidth) {
      const W* right[kWidth];
      DYRELU_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        right[j] = p_.right.values.as<W>() +
                   (column_ + std::min(first + j, columns_ - 1)) * p_.right.stride;
      }
      V totals[kHeight * kWidth] = {};
      const auto accumulate = [&](int64_t k, auto count) __attribute__((always_inline)) {
        V b[kWidth];
        DYRELU_UNROLL
        for (int j = 0; j < kWidth; ++j) b[j] = load(right[j] + k, count);
        DYRELU_UNROLL
        for (int r = 0; r < kHeight; ++r) {
          const V a = load(left_[top + r] + k, count);
          DYRELU_UNROLL
          for (int j = 0; j < kWidth; ++j)
            totals[r * kWidth + j] = mul_add(a, b[j], totals[r * kWidth + j]);
        }
      };
      for_each_vector<W>(0, p_.depth, accumulate);
      W sums[kHeight][kWidth];
      sum_lanes<kHeight * kWidth, W>(totals, reinterpret_cast<W*>(sums));
      DYRELU_UNROLL
      for (int r = 0; r < kHeight; ++r)
        std::memcpy(&totals_[top + r][first], sums[r], sizeof sums[r]);
    }
  }

  template <class Count>
  void finish(Count count) const {
    const Product p = p_;  // a copy that no store can alias
    for (int v = 0; v < kVectors && lanes_in(v); ++v) {
      const auto lanes = count(v);
      const auto read = [=](Array table, int64_t at) { return load(table.as<W>() + at, lanes); };
      const auto write = [=](Array table, int64_t at, V value) {
        store(table.as<W>() + at, value, lanes);
      };
      const int64_t column = column_ + v * kLanes<W>;
      for (int64_t r = 0, row = row_, rows = rows_; r < rows; ++r, ++row) {
        const int64_t at = row * p.columns + column;
        const V total = p.depth ? load(&totals_[r][v * kLanes<W>], lanes) : read(p.out, at);
        write(p.out, at, p.epilogue.apply(total, column, at, read, write));
      }
    }
  }

  const Product& p_;
  const int64_t row_, column_;
  const int rows_, columns_;
  const W* left_[kRows];
  alignas(kVectorBytes) W totals_[kRows][kColumns];
};

}  // namespace dyrelu::cpu
