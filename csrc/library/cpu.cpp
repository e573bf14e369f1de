// One CPU kernel library. The loader defines the two macros.
#include "cpu/kernels.h"

const dyrelu::Library* dyrelu_library() {
  using namespace dyrelu;
  using Act = DYRELU_ACTIVATION;
  using T = DYRELU_ELEMENT;
  static const cpu::Library library{describe_library<Act, T>(Loops::kCpu), cpu::find_loop<Act, T>};
  return &library;
}
