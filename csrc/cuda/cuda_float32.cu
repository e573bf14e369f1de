#include "cuda/kernels.cuh"

namespace dyrelu::cuda {
template Unsummed sweep_as<float>(const Sweep&, Workspace&);
}  // namespace dyrelu::cuda
