// Ties the kernels to torch's current device and stream.
#include "cuda/export.h"

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

namespace dyrelu::cuda {

Stream current_stream() {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  int multiprocessors = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount,
                                        stream.device_index()));
  return {stream.stream(), multiprocessors};
}

}  // namespace dyrelu::cuda

PyMODINIT_FUNC PyInit_dyrelu_gpu() {
  return dyrelu::cuda::export_backend("dyrelu_gpu", dyrelu::cuda::make_backend("cuda"));
}
