// Runs the stages around any activation, in order: norm, residual, activation, scale. An op sets
// the activation's parameters and the scale in `sweep`. One that computes them from x says how.
#pragma once

#include "ops/blocks.h"
#include "ops/call.h"

namespace dyrelu::ops {

// The steps of an op whose parameters depend on the means over positions of the activation's input.
struct ParameterSource {
  Table pooled;
  Table centred;  // after a norm: the means of x - mean, which its gradients need
  int64_t weight_bytes;
  // Forward: `unsummed`, if it has sums, is the step that has yet to write `pooled`.
  virtual void forward(SampleRange, const SumParts& unsummed) const = 0;
  // Backward: from the Backward pass's sums to the sweep's pooling gradients.
  virtual void backward(SampleRange, RowSums) const = 0;

  Array scores, score_weight_sums;  // (samples, positions) and (samples, channels), for attention

 protected:
  ~ParameterSource() = default;
};

class Chain {
 public:
  const Context context;
  Sweep sweep;

 protected:
  Chain(const Kernels& kernels, const Tensor& x, Indexing own, const NormOptions* norm,
        const OptionalTensor& residual)
      : context(kernels, x, norm ? std::max(own, norm->indexing()) : own),
        sweep(context.sweep()),
        norm_options_(norm) {
    TORCH_CHECK_VALUE(norm || !residual, "a residual is added after a norm only");
    if (residual) residual_ = laid_out_like(context.x, "the residual", *residual);
    sweep.residual.values = input_array(residual_).data;
  }

  // Calls visit() on blocks of samples where that saves a reading from memory, else on all at once.
  void for_each_range(bool reads_twice, const ParameterSource* source,
                      c10::function_ref<void(SampleRange)> visit) const {
    TORCH_CHECK_VALUE(!norm_options_ || !sweep.scale.values, "a scale cannot follow a norm");
    const bool independent = !norm_options_ || norm_options_->groups;
    if (!reads_twice || !independent) return visit({0, context.shape.samples});
    const int tensors = 1 + bool(sweep.grad) + residual_.defined();
    for_each_block(context, tensors, source ? source->weight_bytes : 0, visit);
  }

  void run_sweep(Pass pass, const Sweep& s) const {
    Scratch scratch(context);
    context.add_up(context.backend.sweep(context.library, pass, s, scratch));
  }

  const NormOptions* const norm_options_;
  Tensor residual_;
};

class ForwardChain : public Chain {
 public:
  ForwardChain(const ForwardCall& call, Indexing own)
      : Chain(call.kernels, call.x, own, call.norm ? &call.norm->options : nullptr, call.residual) {
    if (call.norm && call.replay) {
      const NormLayout layout(context, call.norm->options);
      given_statistics_ = layout.checked(context, call.replay->statistics);
      sweep.norm.statistics = layout.planes(input_array(given_statistics_));
    } else if (call.norm) {
      sweep.norm.statistics = norm_.emplace(context, *call.norm).planes();
    }
  }

  ForwardResult run(const ParameterSource* source = nullptr, Tensor saved = {}) {
    const Tensor y = empty_as(context.x);
    sweep.out = y.mutable_data_ptr();
    for_each_range(source || norm_, source, [&](SampleRange range) {
      Sweep some = sweep;
      some.narrow(range, 0);
      if (source) {
        find_parameters(*source, range, some);
      } else if (norm_) {
        norm_->run(range, some, {});
      }
      run_sweep(Pass::kForward, some);
    });
    return {y, norm_ ? norm_->statistics : Tensor(), std::move(saved)};
  }

 private:
  void find_parameters(const ParameterSource& source, SampleRange range, const Sweep& some) const {
    Scratch scratch(context);
    const Array pooled = source.pooled.slice(range).array();
    Sweep pool = some;
    pool.sums = pooled;
    if (!norm_) {
      pool.position_sums = source.scores.advanced(range.first * some.shape.positions, some.dtype);
      const PartialSums partial = context.backend.pool(pool, scratch);
      context.add_up({{}, partial.position_sums});
      return source.forward(range, partial.sums);
    }
    // The norm's moments give x's share of the pool. The residual's takes a sweep.
    if (residual_.defined()) {
      pool.x = std::exchange(pool.residual.values, nullptr);
      context.add_up(context.backend.pool(pool, scratch));
    }
    const Array residual_mean = residual_.defined() ? pooled : Array{};
    const Array centred = source.centred.slice(range).array();
    norm_->run(range, some, {{}, residual_mean, centred, pooled, 1.0 / some.shape.positions});
    source.forward(range, {});
  }

  std::optional<NormForward> norm_;
  Tensor given_statistics_;
};

class BackwardChain : public Chain {
 public:
  // The op has `own_inputs` tensors. With `own_sums` it wants `sums`, whatever else is needed.
  BackwardChain(const BackwardCall& call, Indexing own, int own_inputs, bool own_sums)
      : Chain(call.kernels, call.x, own, call.norm ? &*call.norm : nullptr, call.residual),
        grads_(1 + own_inputs + (call.norm ? kStageInputs : 0)),
        first_stage_input_(1 + own_inputs),
        needed_(call.needed),
        own_sums_(own_sums),
        grad_(laid_out_like(context.x, "the gradient", call.grad)) {
    TORCH_CHECK_VALUE(own_inputs <= kMaxParameters, "too many tensors: ", own_inputs);
    sweep.grad = grad_.const_data_ptr();
    const bool trains_norm = call.norm && (needs(kNormWeight) || needs(kNormBias));
    if (call.norm) {
      norm_.emplace(context, *call.norm, call.statistics, trains_norm, scratch);
      // Statistics of x add to its gradient, and lines after a norm always take a second pass.
      two_passes_ = (call.norm->from_input && needs_x()) || context.library.pieces > 0;
    }
    sums_per_channel = context.library.learnable + (call.norm ? 2 : 0);
    if (own_sums || trains_norm || two_passes_) {
      sums = scratch.reserve(context.shape.samples, context.shape.channels * sums_per_channel);
    }
  }

  Arena scratch{16};  // in whole cache lines; the op allocates it, with any tables of its own
  int64_t sums_per_channel;
  Table sums;  // the Backward pass's

  void run(const ParameterSource* source = nullptr) {
    const bool two_passes = two_passes_ || source;
    // Such an activation's second pass starts from the residual's gradient, which the first writes.
    const bool relays = two_passes && residual_.defined() && context.library.gradient_from_output;
    // The next steps add up a split sum themselves. Only those after the last range need `sums`.
    const bool needs_totals = (own_sums_ && !source) || (norm_ && norm_options_->groups);
    if (needs_x()) grads_[0] = empty_as(context.x);
    if (residual_.defined() && (needs(kResidualInput) || relays)) {
      sweep.residual.grad = (stage_grad(kResidualInput) = empty_as(context.x)).mutable_data_ptr();
    }
    sweep.out = output_array(grads_[0]).data;
    sweep.sums = sums.array();
    if (norm_) sweep.norm = norm_->stage();

    for_each_range(two_passes, source, [&](SampleRange range) {
      Sweep first = sweep;
      first.narrow(range, sums_per_channel);
      Sweep second = first;
      if (two_passes) first.out = nullptr;
      if (two_passes && !relays) first.residual.grad = nullptr;
      Scratch parts(context);
      RowSums row_sums{first.sums, sums_per_channel};
      if (first.out || first.sums || first.residual.grad || first.position_sums) {
        PartialSums partial = context.backend.sweep(context.library, Pass::kBackward, first, parts);
        if (partial.sums.sums && !needs_totals) {
          const SumParts skipped = std::exchange(partial.sums, {});
          row_sums = {skipped.parts, sums_per_channel, skipped.extent.terms};
        }
        context.add_up(partial);
      }
      if (source) source->backward(range, row_sums);
      if (norm_ && sums) {
        norm_->run(range.count, norm_sums(range, row_sums, source),
                   two_passes ? first.norm.correction : Planes{});
        if (needs_x()) norm_->share_correction();
      }
      if (!two_passes) return;
      if (relays) second.grad = std::exchange(second.residual.grad, nullptr);
      second.position_sums = second.sums = {};
      if (source) {
        second.sums =
            source->score_weight_sums.advanced(range.first * second.shape.channels, second.dtype);
      }
      if (second.out || second.sums || second.residual.grad)
        run_sweep(Pass::kInputGradient, second);
    });

    if (!norm_) return;
    if (sums)
      norm_->finish(
          norm_sums({0, context.shape.samples}, {sums.array(), sums_per_channel}, source));
    stage_grad(kNormWeight) = norm_->weight_grad;
    stage_grad(kNormBias) = norm_->bias_grad;
  }

  Tensor& own_grad(int own_input) { return grads_[1 + own_input]; }

  // Drops those that were made along the way without being asked for.
  Gradients finish() {
    for (size_t i = 0; i < grads_.size(); ++i) {
      if (!needed_[i]) grads_[i].reset();
    }
    return std::move(grads_);
  }

 private:
  bool needs_x() const { return needed_[0]; }
  bool needs(StageInput input) const { return needed_[first_stage_input_ + input]; }
  Tensor& stage_grad(StageInput input) { return grads_[first_stage_input_ + input]; }

  NormSums norm_sums(SampleRange range, RowSums row_sums, const ParameterSource* source) const {
    return {row_sums,
            sweep.pooling.mean_grad.advanced(range.first * context.shape.channels, context.dtype),
            source ? source->centred.slice(range).array() : Array{},
            sweep.norm.statistics.from_sample(range.first, context.dtype)};
  }

  Gradients grads_;
  const int first_stage_input_;
  const Needed needed_;
  const bool own_sums_;
  const Tensor grad_;
  std::optional<NormBackward> norm_;
  bool two_passes_ = false;
};

}  // namespace dyrelu::ops
