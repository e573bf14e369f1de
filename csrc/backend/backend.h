// All that the ops need from a device.
#pragma once

#include <variant>

#include "backend/gate_gradient.h"
#include "backend/library.h"
#include "backend/norm_steps.h"
#include "backend/product.h"
#include "backend/softmax.h"

namespace dyrelu {

using Reduction =
    std::variant<SumParts, MergeMoments, FinalizeStatistics, FinalizeGradients, GateGradient>;

// Calls visit(step, W{}) with the reduction's own type and the type of its tables.
template <class Visitor>
void visit_reduction(const Reduction& reduction, DType dtype, Visitor visit) {
  std::visit([&](const auto& step) { visit_wide(dtype, [&](auto wide) { visit(step, wide); }); },
             reduction);
}

struct Backend {
  const char* device_type;  // whose memory it reads
  Loops loops;              // whose libraries it runs

  PartialSums (*sweep)(const Library&, Pass, const Sweep&, Workspace&);
  PartialSums (*pool)(const Sweep&, Workspace&);
  PartialMoments (*moments)(const Sweep&, Workspace&);
  void (*reduce)(const Reduction&, DType);
  void (*multiply)(const Products&, DType);
  void (*softmax)(const Softmax&, DType);

  // The most multiply-adds for which `multiply` is the better choice than ATen.
  int64_t max_own_product;
  // How many bytes of samples a host thread can take through consecutive passes and find in its
  // cache; 0 if passes are to take all samples at once.
  int64_t block_bytes;
};

// The name under which an extension module hands its Backend to Python.
constexpr const char* kBackendCapsule = "dyrelu_cuda.Backend";

}  // namespace dyrelu
