#include "cuda/kernels.cuh"

namespace dyrelu::cuda {
template Unsummed sweep_as<double>(const Sweep&, Workspace&);
}  // namespace dyrelu::cuda
