// Picks the kernel for a sweep.
#pragma once

#include "backend/dispatch.h"
#include "cuda/channels_last.cuh"
#include "cuda/planar.cuh"

namespace dyrelu::cuda {

template <class P, class T>
PartialSums launch_pass(Stream stream, const Sweep& s, Workspace& workspace) {
  if constexpr (P::kPerChannel) {
    if (s.shape.channels_last) return launch_channels_last<P, T>(stream, s, workspace);
  }
  return launch_planar<P, T>(stream, s, workspace);
}

template <class Act, class T>
PartialSums launch_activation(Stream stream, Pass pass, const Sweep& s, Workspace& workspace) {
  return visit_pass<Act>(pass, s.stages(), [&](auto traits) {
    return launch_pass<decltype(traits), T>(stream, s, workspace);
  });
}

}  // namespace dyrelu::cuda
