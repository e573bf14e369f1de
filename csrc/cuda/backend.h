#pragma once

#include "math/backend.h"

namespace dyrelu::cuda {

// Launch on the current device, which the caller sets.
Unsummed sweep(const Sweep& s, Workspace& workspace);
void fold(const Fold& step, DType dtype);
void multiply(const Product& product, DType dtype);
void softmax(const Softmax& s, DType dtype);

template <class T>
Unsummed sweep_as(const Sweep& s, Workspace& workspace);

// Defined by the module, so that no kernel needs torch's headers.
void* current_stream();
int multiprocessors();

}  // namespace dyrelu::cuda
