#include "cuda/kernels.cuh"

namespace dyrelu::cuda {
template Unsummed sweep_as<Float16>(const Sweep&, Workspace&);
}  // namespace dyrelu::cuda
