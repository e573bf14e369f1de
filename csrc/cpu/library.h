// A CPU kernel library's entry point. It holds loops only: the back end spreads them over threads.
#pragma once

#include "backend/library.h"
#include "cpu/tiling.h"

namespace dyrelu::cpu {

struct Loop {
  void (*run)(const Sweep&, const Tiling&, int64_t first_tile, int64_t last_tile);
  int sums;
  bool sums_positions;
};

struct Library : dyrelu::Library {
  Loop (*find_loop)(Pass, const Sweep&);
};

}  // namespace dyrelu::cpu
