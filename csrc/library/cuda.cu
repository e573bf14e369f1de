// One CUDA kernel library. The loader defines the two macros.
#include "cuda/kernels.cuh"

const dyrelu::Library* dyrelu_library() {
  using namespace dyrelu;
  using Act = DYRELU_ACTIVATION;
  using T = DYRELU_ELEMENT;
  static const cuda::Library library{describe_library<Act, T>(Loops::kCuda),
                                     cuda::launch_activation<Act, T>};
  return &library;
}
