// The Python entries. The ops are headers of this one file, as torch's take seconds to parse.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/Exceptions.h>

#include "cpu/backend.h"
#include "ops/casters.h"
#include "ops/max_affine.h"

namespace dyrelu::ops {
namespace {

namespace py = pybind11;
using namespace py::literals;

// In force while an op runs. Python has recorded the autograd node, and autocast must not narrow
// the matrix products.
struct NativeScope {
  py::gil_scoped_release unlocked;
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

// Defines <name>_forward, <name>_replay and <name>_backward. Each takes the arguments of its kind
// of call, and then the op's own, of which `own_names` are the names.
template <class... Own, class... Names>
void define_op(py::class_<Kernels>& kernels, const std::string& name,
               ForwardResult (*forward)(const ForwardCall&, Own...),
               Gradients (*backward)(const BackwardCall&, Own...), const Names&... own_names) {
  const auto run_forward = [forward](const Kernels& self, const Tensor& x,
                                     const std::optional<Norm>& norm,
                                     const OptionalTensor& residual, Own... own) {
    const NativeScope scope;
    return forward({self, x, norm, residual}, own...);
  };
  const auto run_replay =
      [forward](const Kernels& self, const Tensor& x, const std::optional<NormOptions>& options,
                const OptionalTensor& residual, const OptionalTensor& statistics,
                const OptionalTensor& saved, Own... own) {
        std::optional<Norm> norm;
        if (options) norm.emplace().options = *options;
        const Kept kept{statistics, saved};
        const NativeScope scope;
        return std::get<0>(forward({self, x, norm, residual, &kept}, own...));
      };
  const auto run_backward = [backward](const Kernels& self, const Tensor& grad, const Tensor& x,
                                       const std::optional<NormOptions>& norm,
                                       const OptionalTensor& residual,
                                       const OptionalTensor& statistics,
                                       const OptionalTensor& saved, Needed needed, Own... own) {
    const NativeScope scope;
    return backward({self, grad, x, norm, residual, statistics, saved, needed}, own...);
  };
  kernels.def((name + "_forward").c_str(), torch::wrap_pybind_function(run_forward), "x"_a,
              "norm"_a, "residual"_a, own_names...);
  kernels.def((name + "_replay").c_str(), torch::wrap_pybind_function(run_replay), "x"_a, "norm"_a,
              "residual"_a, "statistics"_a, "saved"_a, own_names...);
  kernels.def((name + "_backward").c_str(), torch::wrap_pybind_function(run_backward), "grad"_a,
              "x"_a, "norm"_a, "residual"_a, "statistics"_a, "saved"_a, "needed"_a, own_names...);
}

Kernels open_kernels(const py::object& capsule, const std::string& library) {
  const auto* backend = static_cast<Backend*>(PyCapsule_GetPointer(capsule.ptr(), kBackendCapsule));
  if (!backend) throw py::error_already_set();
  return Kernels(*backend, library);
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  py::class_<Kernels> kernels(module, "Kernels", py::module_local());
  kernels.def(py::init(torch::wrap_pybind_function(open_kernels)), "backend"_a, "library"_a);
  kernels.def_property_readonly("gradient_from_output", [](const Kernels& self) {
    return self.library.gradient_from_output;
  });
  define_op(kernels, "pointwise", pointwise_forward, pointwise_backward, "options"_a, "tensors"_a);
  define_op(kernels, "max_affine", max_affine_forward, max_affine_backward, "slopes"_a,
            "intercepts"_a, "attention"_a);
  define_op(kernels, "dyrelu", dyrelu_forward, dyrelu_backward, "options"_a, "fc1_weight"_a,
            "fc1_bias"_a, "fc2_weight"_a, "fc2_bias"_a, "attention_weight"_a);
  define_op(kernels, "squeeze_excite", squeeze_excite_forward, squeeze_excite_backward, "options"_a,
            "fc1_weight"_a, "fc1_bias"_a, "fc2_weight"_a, "fc2_bias"_a);
  module.attr("backend") = py::capsule(&cpu::kBackend, kBackendCapsule);
  module.attr("instruction_set") = cpu::kInstructionSet;
}

}  // namespace dyrelu::ops
