// A linear layer of a hyper-function, forward and backward.
#pragma once

#include <ATen/Context.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/sum.h>

#include "ops/context.h"

namespace dyrelu::ops {

// Whether ATen would round float32 factors to TF32 or bfloat16 in spite of NoTF32Guard, which
// reaches neither oneDNN nor cuBLASLt.
inline bool rounds_factors(const Tensor& t) {
  at::Context& settings = at::globalContext();
  const at::Float32Precision precision = settings.float32Precision(
      t.is_cpu() ? at::Float32Backend::MKLDNN : at::Float32Backend::CUDA, at::Float32Op::MATMUL);
  const bool reduced =
      precision == at::Float32Precision::TF32 || precision == at::Float32Precision::BF16;
  return reduced && t.scalar_type() == at::kFloat &&
         (t.is_cpu() || settings.blasPreferredBackend() == at::BlasBackend::Cublaslt);
}

// In full precision whatever torch's settings, so that accuracy does not change with the size.
// It has no bias, since addmm would go to cuBLASLt.
inline void multiply_with_aten(Tensor out, const Tensor& left, const Tensor& right) {
  const at::NoTF32Guard no_tf32;
  if (rounds_factors(out)) {
    out.copy_(at::mm(left.to(at::kDouble), right.to(at::kDouble)));
  } else {
    at::mm_out(out, left, right);
  }
}

// Small products run on the back end's kernel, with their epilogue. Large ones go to ATen, and the
// kernel applies the epilogue alone. Each method adds to `due` what the kernel has yet to do.
class Linear {
 public:
  // The weight may have further dimensions of size 1, as a pointwise convolution's has.
  Linear(const Context& context, const char* name, const Tensor& weight, int64_t inputs)
      : inputs(inputs),
        outputs(weight.dim() >= 2 ? weight.size(0) : 0),
        context_(context),
        name_(name) {
    TORCH_CHECK_VALUE(outputs > 0 && weight.size(1) == inputs && weight.numel() == outputs * inputs,
                      name, " must have a weight for ", inputs, " inputs, got ", weight.sizes());
  }

  // Before any product, with the constructor's weight.
  void load(const Tensor& weight, const OptionalTensor& bias) {
    weight_ = context_.widened(name_, weight, weight.sizes());
    bias_ = context_.widened(name_, bias, {outputs});
  }

  const int64_t inputs, outputs;

  int64_t bytes() const { return weight_.nbytes(); }

  // `unsummed`, if it has sums, is the step that has yet to write `in`.
  void forward(Products& due, Table in, Nonlinearity nonlinearity, Table pre_activation, Table out,
               const SumParts& unsummed = {}) const {
    Product p{in.rows, outputs, inputs, {in.array(), inputs, 1}, {input_array(weight_), inputs, 1}};
    p.epilogue = {input_array(bias_), nonlinearity, pre_activation.array()};
    p.left_parts = unsummed;
    run(due, p, out, [&] { multiply_with_aten(out.view(), in.view(), matrix().t()); });
  }

  // With a `nonlinearity` before the layer, the gradient goes on through it, to its input `at`.
  void input_gradient(Products& due, Table out_grad, Table in_grad,
                      Nonlinearity nonlinearity = Nonlinearity::kNone, Table at = {}) const {
    Product p{out_grad.rows,
              inputs,
              outputs,
              {out_grad.array(), outputs, 1},
              {input_array(weight_), 1, inputs}};
    p.epilogue = {{}, nonlinearity, {}, at.array()};
    run(due, p, in_grad, [&] { multiply_with_aten(in_grad.view(), out_grad.view(), matrix()); });
  }

  void parameter_gradients(Products& due, Table in, Table out_grad, Tensor& weight_grad,
                           Tensor& bias_grad) const {
    weight_grad = empty_as(weight_);
    if (bias_.defined()) bias_grad = context_.empty({outputs});
    const Table out{&weight_grad, 0, outputs, inputs};
    Product p{outputs, inputs, in.rows, {out_grad.array(), 1, outputs}, {in.array(), 1, inputs}};
    p.left_sums = output_array(bias_grad);
    run(due, p, out, [&] {
      multiply_with_aten(out.view(), out_grad.view().t(), in.view());
      if (bias_.defined()) at::sum_out(bias_grad, out_grad.view(), 0);
    });
  }

 private:
  // A longer sum goes to ATen too, which takes it in blocks and so keeps more of its accuracy.
  static constexpr int64_t kMaxOwnDepth = 8192;

  Tensor matrix() const { return Table{&weight_, 0, outputs, inputs}.view(); }

  template <class WithATen>
  void run(Products& due, Product p, Table out, WithATen with_aten) const {
    p.out = out.array();
    if (p.depth > kMaxOwnDepth || p.rows * p.columns * p.depth > context_.backend.max_own_product) {
      context_.add_up({std::exchange(p.left_parts, {})});
      with_aten();
      if (p.epilogue.is_empty()) return;
      p.depth = 0;
    }
    due.add(p);
  }

  const Context& context_;
  const char* const name_;
  Tensor weight_, bias_;
};

}  // namespace dyrelu::ops
