// From a sweep's run-time fields to a pass type. This decides which kernels are compiled.
#pragma once

#include <stdexcept>

#include "math/passes.h"

namespace dyrelu {

// The combinations of stages that each activation has kernels for.
template <class Act>
constexpr bool is_compiled(unsigned stages) {
  if (stages == kNorm || stages == (kNorm | kResidual)) return Act::kTakesStages;
  if (stages == kScale) return Act::kTakesStages && Act::kPieces > 0;
  return stages == 0;
}

// Calls visit(P{}) with the type of this pass of `Act`, for these stages.
template <class Act, unsigned kStages = 0, class Visitor>
auto visit_pass(Pass pass, unsigned stages, Visitor visit) -> decltype(visit(Pool<false>{})) {
  if constexpr (is_compiled<Act>(kStages)) {
    if (stages == kStages) {
      if (pass == Pass::kForward) return visit(Forward<Act, kStages>{});
      if (pass == Pass::kBackward) return visit(Backward<Act, kStages>{});
      if constexpr (Act::kGradientFromOutput && (kStages & kResidual)) {
        // Backward has written the residual's gradient, and the op passes that as `grad`.
        return visit(InputGradient<Identity, kStages & ~kResidual>{});
      } else if constexpr (Act::kPieces > 0 || (kStages & kNorm)) {
        return visit(InputGradient<Act, kStages>{});
      }
    }
  }
  if constexpr (kStages < (kNorm | kResidual | kScale)) {
    return visit_pass<Act, kStages + 1>(pass, stages, visit);
  }
  throw std::invalid_argument("this activation has no kernel for this combination of stages");
}

// Calls visit(P{}, T{}) with the pool that `s` asks for, and its element type.
template <class Visitor>
auto visit_pool(const Sweep& s, Visitor visit) {
  return visit_dtype(s.dtype, [&](auto element) {
    return s.position_sums ? visit(Pool<true>{}, element) : visit(Pool<false>{}, element);
  });
}

}  // namespace dyrelu
