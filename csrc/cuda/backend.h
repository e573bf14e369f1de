// The CUDA back end's entries. They launch on the current device, which the caller sets.
#pragma once

#include "backend/backend.h"
#include "cuda/library.h"

namespace dyrelu::cuda {

// `device_type` is "cuda", except in the tests' emulator.
Backend make_backend(const char* device_type);

// Defined by the module.
Stream current_stream();

}  // namespace dyrelu::cuda
