// Runs the CPU's loops on torch's thread pool.
#include "cpu/backend.h"

#include <ATen/Parallel.h>

#include "cpu/kernels.h"
#include "cpu/moments.h"
#include "cpu/product.h"
#include "cpu/softmax.h"

namespace dyrelu::cpu {
namespace {

void run_tiles(decltype(Loop::run) run, const Sweep& s, const Tiling& tiling) {
  const int64_t grain = ceil_div(kElementsPerThread, s.shape.elements() / tiling.count());
  at::parallel_for(0, tiling.count(), grain,
                   [&](int64_t first, int64_t last) { run(s, tiling, first, last); });
}

PartialSums run_loop(const Loop& loop, Sweep s, Workspace& workspace) {
  Tiling tiling(s.shape, loop.sums_positions);
  const int tensors = 2 + bool(s.grad) + bool(s.residual.values) + bool(s.residual.grad);
  tiling.outgrows_cache = tensors * s.tensor_bytes > kCacheBytesPerThread * at::get_num_threads();
  const PartialSums partial = split_sums(s, loop.sums, tiling.parts, workspace);
  run_tiles(loop.run, s, tiling);
  return partial;
}

PartialSums sweep(const dyrelu::Library& library, Pass pass, const Sweep& s, Workspace& workspace) {
  return run_loop(static_cast<const Library&>(library).find_loop(pass, s), s, workspace);
}

PartialSums pool(const Sweep& s, Workspace& workspace) {
  const Loop loop = visit_pool(s, [&](auto traits, auto element) {
    return loop_for<decltype(traits), decltype(element)>(s.shape);
  });
  return run_loop(loop, s, workspace);
}

PartialMoments moments(const Sweep& over, Workspace& workspace) {
  const Shape& shape = over.shape;
  const Tiling tiling(shape, false);
  const int64_t parts = tiling.parts.of_sums;
  Sweep s = over;
  s.sums = workspace.allocate(shape.samples * parts * shape.channels * kNumbersPerMoments);
  visit_dtype(s.dtype, [&](auto element) {
    using T = decltype(element);
    run_tiles(shape.channels_last ? channels_last_moments<T> : planar_moments<T>, s, tiling);
  });
  return {s.sums, shape.samples, parts};
}

// The team of backend/reduction.h.
struct OneThread {
  template <int kCount, class Add>
  DYRELU_INLINE Totals<kCount> sum(int64_t terms, Add add) const {
    Totals<kCount> totals{};
    for (int64_t t = 0; t < terms; ++t) add(t, totals.values);
    return totals;
  }
  template <class F>
  DYRELU_INLINE void for_each(int64_t count, F f) const {
    for (int64_t t = 0; t < count; ++t) f(t);
  }
  DYRELU_INLINE bool leads() const { return true; }
};

template <class W, class Step>
__attribute__((flatten)) void reduce_outputs(const Step step, int64_t first, int64_t last) {
  int64_t o = first / step.extent.inner, i = first % step.extent.inner;
  for (int64_t output = first; output < last; ++output) {
    step.template run<W>(o, i, OneThread{});
    if (++i == step.extent.inner) i = 0, ++o;
  }
}

void reduce(const Reduction& reduction, DType dtype) {
  visit_reduction(reduction, dtype, [](const auto& step, auto wide) {
    const int64_t grain = ceil_div(kReductionTermsPerThread, step.extent.terms + 1);
    at::parallel_for(
        0, step.extent.outer * step.extent.inner, grain,
        [&](int64_t first, int64_t last) { reduce_outputs<decltype(wide)>(step, first, last); });
  });
}

template <class W>
void multiply_as(const Product& p) {
  using Tile = ProductTile<W>;
  // Tiles go down a strip of columns, whose part of the right factor then stays in cache.
  const int64_t down = ceil_div(p.rows, Tile::kRows), across = ceil_div(p.columns, Tile::kColumns);
  const int64_t grain = ceil_div(kProductStepsPerThread, p.depth + kEpilogueSteps);
  at::parallel_for(0, down * across, grain, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i)
      Tile(p, i % down * Tile::kRows, i / down * Tile::kColumns).run();
  });
  if (!p.left_sums) return;
  // Those sums are the product of a row of ones with the left factor.
  W one = 1;
  multiply_as<W>({1, p.rows, p.depth, {{&one}, 0, 0}, p.left, p.left_sums});
}

void multiply(const Products& all, DType dtype) {
  for (const Product& p : all) {
    if (p.left_parts.sums) reduce(p.left_parts, dtype);
    visit_wide(dtype, [&](auto wide) { multiply_as<decltype(wide)>(p); });
  }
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

const Backend kBackend{"cpu",  Loops::kCpu, sweep,   pool,           moments,
                       reduce, multiply,    softmax, kMaxOwnProduct, kBlockBytes};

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
