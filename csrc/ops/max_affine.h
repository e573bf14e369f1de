// A maximum of lines whose coefficients the caller supplies.
#pragma once

#include "ops/lines.h"

namespace dyrelu::ops {

class MaxAffineInputs {
 public:
  enum { kSlopesInput, kInterceptsInput, kAttentionInput, kCount };

  MaxAffineInputs(Chain& chain, const Tensor& given_slopes, const OptionalTensor& given_intercepts,
                  const OptionalTensor& given_attention) {
    const Context& context = chain.context;
    check_feature_map(context.x);
    TORCH_CHECK_VALUE(given_slopes.dim() == 3, "slopes must have 3 dimensions");
    pieces = given_slopes.size(2);
    check_lines(context.library, pieces, true);
    slopes = bind(chain, kSlopes, "slopes", given_slopes);
    if (given_intercepts) intercepts = bind(chain, kIntercepts, "intercepts", *given_intercepts);
    if (!given_attention) return;
    std::vector<int64_t> sizes = context.x.sizes().vec();
    sizes[1] = 1;
    attention = context.widened("attention", *given_attention, sizes);
    chain.sweep.scale.values = input_array(attention);
  }

  int64_t pieces;
  Tensor slopes, intercepts, attention;

 private:
  Tensor bind(Chain& chain, LineTerm term, const char* name, const Tensor& given) const {
    const Shape& shape = chain.context.shape;
    const auto extent = [&](int64_t d, int64_t full) {
      return given.dim() == 3 && given.size(d) == 1 ? 1 : full;
    };
    const int64_t samples = extent(0, shape.samples), channels = extent(1, shape.channels);
    const Tensor table = chain.context.widened(name, given, {samples, channels, pieces});
    bind_lines(chain, term, pieces, input_array(table),
               {samples == 1 ? 0 : channels * pieces, channels == 1 ? 0 : pieces});
    return table;
  }
};

inline ForwardResult max_affine_forward(const ForwardCall& call, const Tensor& slopes,
                                        const OptionalTensor& intercepts,
                                        const OptionalTensor& attention) {
  ForwardChain chain(call, Indexing::kBySampleAndChannel);
  const MaxAffineInputs inputs(chain, slopes, intercepts, attention);
  return chain.run();
}

inline Gradients max_affine_backward(const BackwardCall& call, const Tensor& slopes,
                                     const OptionalTensor& intercepts,
                                     const OptionalTensor& attention) {
  using In = MaxAffineInputs;
  const bool trains = call.needs(In::kSlopesInput) || call.needs(In::kInterceptsInput);
  BackwardChain chain(call, Indexing::kBySampleAndChannel, In::kCount, trains);
  const Context& context = chain.context;
  const In inputs(chain, slopes, intercepts, attention);
  if (attention) {
    chain.own_grad(In::kAttentionInput) = context.empty(attention->sizes());
    chain.sweep.position_sums = output_array(chain.own_grad(In::kAttentionInput));
  }
  context.allocate(chain.scratch);
  chain.run();

  const auto gradient = [&](const Tensor& of, LineTerm term) {
    return chain.sums.view()
        .view({context.shape.samples, context.shape.channels, chain.sums_per_channel})
        .narrow(2, term * context.library.pieces, inputs.pieces)
        .sum_to_size(of.sizes());
  };
  if (call.needs(In::kSlopesInput)) chain.own_grad(In::kSlopesInput) = gradient(slopes, kSlopes);
  if (intercepts && call.needs(In::kInterceptsInput)) {
    chain.own_grad(In::kInterceptsInput) = gradient(*intercepts, kIntercepts);
  }
  return chain.finish();
}

}  // namespace dyrelu::ops
