// The back end's entries, and the kernels that do not depend on the activation.
#include "cuda/backend.h"
#include "cuda/kernels.cuh"
#include "cuda/moments.cuh"
#include "cuda/pooled_product.cuh"
#include "cuda/product.cuh"
#include "cuda/reduction.cuh"
#include "cuda/softmax.cuh"

namespace dyrelu::cuda {
namespace {

PartialSums sweep(const dyrelu::Library& library, Pass pass, const Sweep& s, Workspace& workspace) {
  return static_cast<const Library&>(library).launch(current_stream(), pass, s, workspace);
}

PartialSums pool(const Sweep& s, Workspace& workspace) {
  return visit_pool(s, [&](auto traits, auto element) {
    return launch_pass<decltype(traits), decltype(element)>(current_stream(), s, workspace);
  });
}

PartialMoments moments(const Sweep& s, Workspace& workspace) {
  return visit_dtype(s.dtype, [&](auto element) {
    return launch_moments<decltype(element)>(current_stream(), s, workspace);
  });
}

void reduce(const Reduction& reduction, DType dtype) {
  visit_reduction(reduction, dtype, [](const auto& step, auto wide) {
    launch_reduction<decltype(wide)>(current_stream(), step);
  });
}

void multiply(const Products& all, DType dtype) {
  visit_wide(dtype, [&](auto wide) {
    using W = decltype(wide);
    const Stream stream = current_stream();
    Products tiled;
    for (const Product& p : all) {
      const SumParts& parts = p.left_parts;
      if (parts.sums && parts.extent.terms * p.depth <= kMaxPooledNumbers) {
        launch_pooled_product<W>(stream, p);
        continue;
      }
      if (parts.sums) reduce(parts, dtype);
      p.depth ? tiled.add(p) : launch_epilogue<W>(stream, p);
    }
    if (tiled.count) launch_products<W>(stream, tiled);
  });
}

void softmax(const Softmax& s, DType dtype) {
  visit_wide(dtype, [&](auto wide) { launch_softmax<decltype(wide)>(current_stream(), s); });
}

}  // namespace

Backend make_backend(const char* device_type) {
  // Launches cost more than a second reading saves, so passes take all the samples at once.
  constexpr int64_t kBlockBytes = 0;
  return {device_type, Loops::kCuda, sweep,   pool,           moments,
          reduce,      multiply,     softmax, kMaxOwnProduct, kBlockBytes};
}

}  // namespace dyrelu::cuda
