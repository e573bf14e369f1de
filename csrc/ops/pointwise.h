// Activations with at most one parameter, alone or after a BatchNorm.
#pragma once

#include "ops/norm.h"

namespace dyrelu::ops {

class Pointwise {
 public:
  static Varies varies(const Call& call, bool has_norm) {
    const bool per_channel = !call.tensors.empty() && call.tensors[0].numel() != 1;
    return has_norm || per_channel ? Varies::kByChannel : Varies::kNever;
  }

  Pointwise(Frame& frame, const Call& call, bool has_norm)
      : frame_(frame), s_(frame.sweep(Pass::kForward)) {
    ActivationEntry entry = activation_named(call.op);
    TORCH_CHECK_VALUE(has_norm || !entry.only_after_norm, call.op, " needs a BatchNorm before it");
    const int64_t given = call.tensors.size() + call.numbers.size();
    TORCH_CHECK_VALUE(given == entry.parameters, call.op, " takes ", entry.parameters,
                      " parameters, got ", given);
    if (call.op == Swish::kName && call.tensors.empty() && call.numbers[0] == 1) {
      entry = activation_named(SiLU::kName);
    }
    parameters_ = entry.parameters;
    s_.activation = entry.index;
    if (!call.numbers.empty()) s_.constant = call.numbers[0];
    if (call.tensors.empty()) return;
    const Tensor& t = call.tensors[0];
    const bool shared = t.numel() == 1 && t.dim() <= 1;
    parameter_ = frame.widened("the parameter", t,
                               shared ? t.sizes() : at::IntArrayRef(frame.shape().channels));
    s_.slopes = {input_array(parameter_), 0, shared ? 0 : 1};
  }

  Tensors forward(const std::optional<Norm>& norm) {
    Tensors results{frame_.empty_like_x()};
    if (norm) use_norm(s_, results.emplace_back(normalise(frame_, *norm, false).statistics));
    s_.out = results[0].mutable_data_ptr();
    frame_.run(s_);
    return results;
  }

  Tensors backward(const BackwardCall& call) {
    const Shape& shape = frame_.shape();
    const bool has_norm = call.has_norm(), batch = call.use_batch_statistics.value_or(false);
    call.check_kept(has_norm);
    Normalisation norm;
    if (has_norm) use_norm(s_, norm.statistics = kept_statistics(frame_, call.kept[0]));

    Tensors grads(call.needed.size());
    if (call.needed[0]) grads[0] = frame_.empty_like_x();
    const bool trains = std::count(call.needed.begin() + 1, call.needed.end(), true) > 0;
    if (!call.needed[0] && !trains) return grads;
    Tensor sums;
    if (trains || batch) {
      sums = frame_.table({shape.samples, shape.channels, parameters_ + 2 * has_norm});
    }
    // Without batch statistics, this one pass gives every gradient.
    s_.pass = Pass::kBackward;
    s_.grad = call.grad.const_data_ptr();
    s_.out = batch ? nullptr : array(grads[0]).data;
    s_.sums = array(sums);
    frame_.run(s_);

    if (parameter_.defined() && call.needed[1]) grads[1] = parameter_gradient(sums);
    if (!has_norm || !sums.defined()) return grads;
    const NormGradients norm_grads = norm_gradients(frame_, norm, sums, {}, batch);
    grads.end()[-2] = norm_grads.weight;
    grads.end()[-1] = norm_grads.bias;
    if (batch && call.needed[0]) {
      s_.pass = Pass::kInputGradient;
      s_.out = grads[0].mutable_data_ptr();
      s_.sums = {};
      s_.norm_correction = array(norm_grads.correction);
      frame_.run(s_);
    }
    return grads;
  }

 private:
  Tensor parameter_gradient(const Tensor& sums) const {
    if (sums.numel() == parameter_.numel()) return sums.view(parameter_.sizes());
    const Tensor grad = frame_.table(parameter_.sizes());
    const int64_t count = grad.numel(), width = sums.size(2);
    frame_.run(SumParts{{1, count, sums.numel() / width / count}, width, array(sums), array(grad)});
    return grad;
  }

  Frame& frame_;
  Sweep s_;
  int64_t parameters_;
  Tensor parameter_;
};

}  // namespace dyrelu::ops
