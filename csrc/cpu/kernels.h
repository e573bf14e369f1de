// Picks the loop for a sweep.
#pragma once

#include "backend/dispatch.h"
#include "cpu/channels_last.h"
#include "cpu/library.h"
#include "cpu/planar.h"

namespace dyrelu::cpu {

template <class P, class T>
Loop loop_for(const Shape& shape) {
  Loop loop{sweep_planar<P, T>, P::kSums, P::kSumsPositions};
  if constexpr (P::kPerChannel) {
    if (shape.channels_last) loop.run = sweep_channels_last<P, T>;
  }
  return loop;
}

template <class Act, class T>
Loop find_loop(Pass pass, const Sweep& s) {
  return visit_pass<Act>(pass, s.stages(),
                         [&](auto traits) { return loop_for<decltype(traits), T>(s.shape); });
}

}  // namespace dyrelu::cpu
