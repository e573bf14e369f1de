// Picks the kernel for a sweep. One source file instantiates each element type, to build in
// parallel.
#pragma once

#include "cuda/channels_last.cuh"
#include "cuda/planar.cuh"
#include "math/dispatch.h"

namespace dyrelu::cuda {

template <class T>
Unsummed sweep_as(const Sweep& s, Workspace& workspace) {
  Unsummed (*launch_pass)(const Sweep&, Workspace&) = nullptr;
  visit_pass(s, [&](auto pass) {
    using P = decltype(pass);
    launch_pass = launch_planar<P, T>;
    if constexpr (P::kPerChannel) {
      if (s.shape.channels_last) launch_pass = launch_channels_last<P, T>;
    }
  });
  return launch_pass(s, workspace);
}

}  // namespace dyrelu::cuda
