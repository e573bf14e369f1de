// The back end's entries, and the kernel that runs folds.
#include "cuda/pack.cuh"
#include "cuda/pooled_product.cuh"
#include "cuda/product.cuh"
#include "cuda/reduce.cuh"
#include "cuda/softmax.cuh"
#include "math/dispatch.h"

namespace dyrelu::cuda {

constexpr int kFoldThreads = 256;

// threadIdx.x picks an output, and the block's rows share its terms.
template <class Step, class W>
static __global__ void __launch_bounds__(kFoldThreads, 1) fold_kernel(const Step step) {
  __shared__ double shared[Step::kTotals * kFoldThreads];
  const int64_t output = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  const int64_t o = output / step.extent.inner, i = output - o * step.extent.inner;
  const int64_t terms = o < step.extent.outer ? step.extent.terms : 0;
  double totals[Step::kTotals] = {};
#pragma unroll 8
  for (int64_t t = threadIdx.y; t < terms; t += blockDim.y) step.template add<W>(o, i, t, totals);
  sum_over_block_rows<Step::kTotals>(totals, shared);
  if (threadIdx.y == 0 && o < step.extent.outer) step.template finish<W>(o, i, totals);
}

void fold(const Fold& any, DType dtype) {
  visit_fold(any, dtype, [](const auto& step, auto wide) {
    const int rows = round_up_to_power_of_2(ceil_div(step.extent.terms, 8), kFoldThreads);
    const int columns = kFoldThreads / rows;
    launch(fold_kernel<std::decay_t<decltype(step)>, decltype(wide)>,
           grid_extent(ceil_div(step.extent.outer * step.extent.inner, columns)),
           dim3(columns, rows), step);
  });
}

void multiply(const Product& p, DType dtype) {
  const SumParts& parts = p.left_parts;
  const bool pooled = parts.sums && parts.extent.terms * p.depth <= kMaxPooledNumbers;
  if (parts.sums && !pooled) fold(parts, dtype);
  visit_wide(dtype, [&](auto wide) {
    using W = decltype(wide);
    pooled ? launch_pooled_product<W>(p) : launch_product<W>(p);
  });
}

void softmax(const Softmax& s, DType dtype) {
  visit_wide(dtype, [&](auto wide) { launch_softmax<decltype(wide)>(s); });
}

Unsummed sweep(const Sweep& s, Workspace& workspace) {
  Unsummed unsummed;
  visit_dtype(s.dtype, [&](auto element) { unsummed = sweep_as<decltype(element)>(s, workspace); });
  return unsummed;
}

}  // namespace dyrelu::cuda
