// Activations whose parameters are numbers, or tensors with one value or one for each channel.
#pragma once

#include "ops/chain.h"

namespace dyrelu::ops {

using Tensors = c10::SmallVector<Tensor, 2>;

struct PointwiseOptions {
  // One for each of the functor's parameters. The tensors fill the empty ones, in order.
  c10::SmallVector<std::optional<double>, 2> constants;
};

class PointwiseParameters {
 public:
  static Indexing indexing(const Tensors& tensors) {
    const auto per_channel = [](const Tensor& t) { return t.defined() && t.numel() != 1; };
    return std::any_of(tensors.begin(), tensors.end(), per_channel) ? Indexing::kByChannel
                                                                    : Indexing::kNone;
  }

  PointwiseParameters(Chain& chain, const PointwiseOptions& options, const Tensors& tensors) {
    const Context& context = chain.context;
    const auto& constants = options.constants;
    const size_t open = std::count(constants.begin(), constants.end(), std::nullopt);
    TORCH_CHECK_VALUE(
        !context.library.pieces && int(constants.size()) == context.library.parameters,
        "these kernels do not take ", constants.size(), " parameters");
    TORCH_CHECK_VALUE(open == tensors.size(), "need ", open, " tensors, got ", tensors.size());
    for (int j = 0; j < int(constants.size()); ++j) {
      Parameter& parameter = chain.sweep.parameters[j];
      parameter.base = constants[j].value_or(-0.0);  // adding -0 changes no value
      if (constants[j]) continue;
      TORCH_CHECK_VALUE(j < context.library.learnable, "parameter ", j, " must be a number");
      const Tensor& t = tensors[bound.size()];
      const bool shared = t.numel() == 1 && t.dim() <= 1;
      const at::IntArrayRef sizes = shared ? t.sizes() : at::IntArrayRef(context.shape.channels);
      bound.push_back({j, context.widened("the parameter", t, sizes)});
      parameter.values = input_array(bound.back().values);
      parameter.strides = {0, shared ? 0 : 1};
    }
  }

  struct Bound {
    int index;  // among the functor's parameters
    Tensor values;
  };
  c10::SmallVector<Bound, 2> bound;
};

inline ForwardResult pointwise_forward(const ForwardCall& call, const PointwiseOptions& options,
                                       const Tensors& tensors) {
  ForwardChain chain(call, PointwiseParameters::indexing(tensors));
  const PointwiseParameters parameters(chain, options, tensors);
  return chain.run();
}

inline Gradients pointwise_backward(const BackwardCall& call, const PointwiseOptions& options,
                                    const Tensors& tensors) {
  bool trains = false;
  for (int i = 0; i < std::min<int>(tensors.size(), kMaxParameters); ++i) trains |= call.needs(i);
  BackwardChain chain(call, PointwiseParameters::indexing(tensors), int(tensors.size()), trains);
  const Context& context = chain.context;
  const PointwiseParameters parameters(chain, options, tensors);
  context.allocate(chain.scratch);
  chain.run();
  for (int i = 0; i < int(tensors.size()); ++i) {
    if (!call.needs(i)) continue;
    const auto& [index, values] = parameters.bound[i];
    const int64_t count = values.numel(), rows = context.shape.samples * context.shape.channels;
    chain.own_grad(i) = context.empty(values.sizes());
    context.reduce(SumParts{{1, count, rows / count},
                            chain.sums_per_channel,
                            chain.sums.array().advanced(index, context.dtype),
                            output_array(chain.own_grad(i))});
  }
  return chain.finish();
}

}  // namespace dyrelu::ops
