// A CUDA kernel library's entry point.
#pragma once

#include "backend/library.h"
#include "backend/partial_sums.h"

namespace dyrelu::cuda {

// Where to launch, on the current device. It is passed in so that no kernel needs torch's headers.
struct Stream {
  void* handle;
  int multiprocessors;
};

struct Library : dyrelu::Library {
  PartialSums (*launch)(Stream, Pass, const Sweep&, Workspace&);
};

}  // namespace dyrelu::cuda
