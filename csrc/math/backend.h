// All that the ops need from a device.
#pragma once

#include "math/folds.h"
#include "math/product.h"
#include "math/softmax.h"
#include "math/sweep.h"

namespace dyrelu {

// Device memory that lasts, in stream order, until the sweep that asked for it is added up.
struct Workspace {
  virtual Array allocate(int64_t wide_numbers) = 0;

 protected:
  ~Workspace() = default;
};

// The folds that add up what a sweep left in parts. One with no `sums` is not needed.
struct Unsummed {
  SumParts sums{}, position_sums{};
};

struct Backend {
  const char* device_type;  // whose memory it reads
  Unsummed (*sweep)(const Sweep&, Workspace&);
  void (*fold)(const Fold&, DType);
  void (*multiply)(const Product&, DType);
  void (*softmax)(const Softmax&, DType);
  // The most multiply-adds for which `multiply` is the better choice than ATen.
  int64_t small_product;
  // How many bytes of samples a host thread can take through consecutive passes and find in its
  // cache; 0 if passes are to take all samples at once.
  int64_t block_bytes;
};

// The name under which another extension module hands over its Backend.
constexpr const char* kBackendCapsule = "dyrelu_cuda.Backend";

// How many workers share each sum. They write disjoint parts, and a fold adds those in a fixed
// order: there are no atomics, and every run gives the same bits.
struct Parts {
  int64_t of_sums = 1;           // sums are written as (samples, parts, channels, sums)
  int64_t of_position_sums = 1;  // and position sums as (samples, parts, positions)
};

// Points a sweep's sums at room for their parts.
inline Unsummed split_sums(Sweep& s, int64_t sums_per_channel, Parts parts, Workspace& workspace) {
  const auto divert = [&](Array& target, int64_t count, int64_t length) {
    const Array total = target;
    if (!total || count == 1) return SumParts{};
    target = workspace.allocate(s.shape.samples * count * length);
    return SumParts{{s.shape.samples, length, count}, 1, target, total};
  };
  return {divert(s.sums, parts.of_sums, s.shape.channels * sums_per_channel),
          divert(s.position_sums, parts.of_position_sums, s.shape.positions)};
}

}  // namespace dyrelu
