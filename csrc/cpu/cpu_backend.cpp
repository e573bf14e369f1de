// Runs sweeps and folds on torch's thread pool.
#include <ATen/Parallel.h>

#include "cpu/backend.h"
#include "cpu/product.h"
#include "cpu/softmax.h"
#include "math/dispatch.h"

namespace dyrelu::cpu {

Tile Tiling::tile(int64_t index) const {
  const int64_t position_part = index % parts.of_sums, position_sums_row = index / parts.of_sums;
  const int64_t sample = position_sums_row / parts.of_position_sums;
  const int64_t channel = position_sums_row % parts.of_position_sums * channels_;
  const int64_t position = position_part * positions_;
  return {sample,
          channel,
          position,
          int(std::min(channels_, shape_.channels - channel)),
          int(std::min(positions_, shape_.positions - position)),
          sample * parts.of_sums + position_part,
          position_sums_row};
}

namespace {

// Less work than this does not repay waking a thread.
constexpr int64_t kElementsPerThread = 32768, kFoldTermsPerThread = 4096,
                  kProductStepsPerThread = 1024, kSoftmaxTermsPerThread = 8192;

// More than a thread's share of the caches on most processors.
constexpr int64_t kCacheBytesPerThread = 12 << 20;

template <class W, class Step>
void fold_outputs(const Step step, int64_t first, int64_t last) {
  const FoldExtent extent = step.extent;
  int64_t o = first / extent.inner, i = first % extent.inner;
  for (int64_t output = first; output < last; ++output) {
    double totals[Step::kTotals] = {};
    for (int64_t t = 0; t < extent.terms; ++t) step.template add<W>(o, i, t, totals);
    step.template finish<W>(o, i, totals);
    if (++i == extent.inner) i = 0, ++o;
  }
}

void fold(const Fold& any, DType dtype) {
  visit_fold(any, dtype, [](const auto& step, auto wide) {
    const int64_t grain = ceil_div(kFoldTermsPerThread, step.extent.terms + 1);
    at::parallel_for(
        0, step.extent.outer * step.extent.inner, grain,
        [&](int64_t first, int64_t last) { fold_outputs<decltype(wide)>(step, first, last); });
  });
}

Unsummed sweep(const Sweep& whole, Workspace& workspace) {
  Kernel kernel{};
  visit_dtype(whole.dtype, [&](auto element) { kernel = kernel_for<decltype(element)>(whole); });
  const Tiling tiling(whole.shape, kernel.sums_positions);
  const int64_t grain = ceil_div(kElementsPerThread, whole.shape.elements() / tiling.count());
  Sweep s = whole;
  s.outgrows_cache =
      (s.grad ? 3 : 2) * s.tensor_bytes > kCacheBytesPerThread * at::get_num_threads();
  const Unsummed unsummed = split_sums(s, kernel.sums, tiling.parts, workspace);
  at::parallel_for(0, tiling.count(), grain,
                   [&](int64_t first, int64_t last) { kernel.run(s, tiling, first, last); });
  return unsummed;
}

template <class W>
void multiply_as(const Product& p) {
  using Tile = ProductTile<W>;
  // Tiles go down a strip of columns, whose part of the right factor then stays in cache.
  const int64_t down = ceil_div(p.rows, Tile::kRows), across = ceil_div(p.columns, Tile::kColumns);
  const int64_t grain = ceil_div(kProductStepsPerThread, p.depth + 16);
  at::parallel_for(0, down * across, grain, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i)
      Tile(p, i % down * Tile::kRows, i / down * Tile::kColumns).run();
  });
  if (!p.left_sums) return;
  W one = 1;
  Product sums{1, p.rows, p.depth, {{&one}, 0, 0}, p.left};
  sums.out = p.left_sums;
  multiply_as<W>(sums);
}

void multiply(const Product& p, DType dtype) {
  if (p.left_parts.sums) fold(p.left_parts, dtype);
  visit_wide(dtype, [&](auto wide) { multiply_as<decltype(wide)>(p); });
}

void softmax(const Softmax& s, DType dtype) {
  visit_wide(dtype, [&](auto wide) {
    using W = decltype(wide);
    const int64_t grain = ceil_div(kSoftmaxTermsPerThread, s.positions);
    at::parallel_for(0, s.samples, grain, [&](int64_t first, int64_t last) {
      for (int64_t n = first; n < last; ++n) run_softmax<Vector<W>>(s, SoftmaxRow<W>(s, n));
    });
  });
}

}  // namespace

const Backend kBackend{"cpu", sweep, fold, multiply, softmax, 1 << 26, 1 << 20};

#if defined(__AVX512BF16__)
const char* const kInstructionSet = "AVX-512 with BF16";
#elif defined(__AVX512F__)
const char* const kInstructionSet = "AVX-512";
#elif defined(__AVX2__)
const char* const kInstructionSet = "AVX2";
#elif defined(__aarch64__)
const char* const kInstructionSet = "NEON";
#else
const char* const kInstructionSet = "portable";
#endif

}  // namespace dyrelu::cpu
