// Cache blocking for ops that read their tensors twice, and whose samples are independent.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/ThreadLocalState.h>
#include <c10/util/FunctionRef.h>

#include "ops/context.h"

namespace dyrelu::ops {

// Calls visit() on blocks of samples, for steps that read `tensors` tensors like x, and
// `weight_bytes` once in each block. If the samples divide evenly enough among the threads, each
// takes its blocks through all the steps alone: no barriers, and the second reading is from cache.
inline void for_each_block(const Context& context, int64_t tensors, int64_t weight_bytes,
                           c10::function_ref<void(SampleRange)> visit) {
  constexpr int64_t kMinBlockOverWeights = 4;  // or reading the weights again costs too much
  constexpr int64_t kSamplesPerIdleTurn = 8;   // a thread may lack one sample in this many
  const int64_t samples = context.shape.samples;
  if (!context.backend.block_bytes) return visit({0, samples});

  const int64_t threads = at::get_num_threads(), share = ceil_div(samples, threads);
  const int64_t sample_bytes = tensors * context.x.nbytes() / samples;
  const int64_t block_bytes =
      std::max(context.backend.block_bytes, kMinBlockOverWeights * weight_bytes);
  const bool balanced = share * threads <= samples + samples / kSamplesPerIdleTurn;
  if (!balanced || 2 * share * sample_bytes < block_bytes) return visit({0, samples});

  const int64_t most = std::max<int64_t>(block_bytes / sample_bytes, 1);
  const at::ThreadLocalState state;
  at::parallel_for(0, samples, 1, [&](int64_t first, int64_t last) {
    const at::ThreadLocalStateGuard guard(state);
    for (const int64_t count = even_chunk(last - first, most); first < last; first += count) {
      visit({first, std::min(count, last - first)});
    }
  });
}

}  // namespace dyrelu::ops
