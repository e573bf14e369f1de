// An activation whose lines a hyper-function computes from its input, with or without attention
// over the positions. DY-ReLU and squeeze-and-excitation are both this.
#pragma once

#include "ops/hyper_function.h"
#include "ops/lines.h"

namespace dyrelu::ops {

// Each term of a line is its base plus its scale times the gate.
struct DynamicSettings {
  Nonlinearity activation, gate;
  c10::ArrayRef<double> slope_bases, intercept_bases;  // the second is empty without intercepts
  double slope_scale, intercept_scale;
  double temperature, divisor;  // of the attention
};

class Dynamic final : ParameterSource {
 public:
  enum { kFc1Weight, kFc1Bias, kFc2Weight, kFc2Bias, kAttentionWeight };

  static ForwardResult forward(const ForwardCall& call, const DynamicSettings& settings,
                               const HyperWeights& weights,
                               const OptionalTensor& attention_weight) {
    ForwardChain chain(call, Indexing::kBySampleAndChannel);
    Dynamic op(chain, settings, weights, attention_weight, call.norm.has_value());
    if (call.replay) {
      op.restore(call.replay->saved);
      op.bind(chain);
      return chain.run();
    }
    op.load(weights, attention_weight);
    chain.context.allocate(op.saved_);
    op.bind(chain);
    return chain.run(&op, op.saved_.buffer);
  }

  // `inputs` is how many tensors of its own the op has.
  static Gradients backward(const BackwardCall& call, const DynamicSettings& settings,
                            const HyperWeights& weights, const OptionalTensor& attention_weight,
                            int inputs) {
    BackwardChain chain(call, Indexing::kBySampleAndChannel, inputs, true);
    const Context& context = chain.context;
    Dynamic op(chain, settings, weights, attention_weight, call.norm.has_value());
    op.load(weights, attention_weight);
    op.restore(call.saved);
    op.bind(chain);
    op.prepare_backward(chain);
    op.add_weight_gradients_ = [&](Products& due) {
      if (call.needs(kFc1Weight) || call.needs(kFc1Bias)) {
        op.hyper_.fc1_gradients(due, chain.own_grad(kFc1Weight), chain.own_grad(kFc1Bias));
      }
      if (call.needs(kFc2Weight) || call.needs(kFc2Bias)) {
        op.hyper_.fc2_gradients(due, chain.own_grad(kFc2Weight), chain.own_grad(kFc2Bias));
      }
    };
    chain.run(&op);

    if (op.add_weight_gradients_) {
      Products due;
      op.add_weight_gradients_(due);
      context.multiply(due);
    }
    if (attention_weight && call.needs(kAttentionWeight)) {
      const Tensor grad = chain.own_grad(kAttentionWeight) = empty_as(op.attention_weight_);
      const Extent over_samples{1, context.shape.channels, context.shape.samples};
      context.reduce(SumParts{over_samples, 1, op.score_weight_sums, output_array(grad)});
    }
    return chain.finish();
  }

 private:
  Dynamic(const Chain& chain, const DynamicSettings& settings, const HyperWeights& weights,
          const OptionalTensor& attention_weight, bool has_norm)
      : context_(chain.context),
        shape_(context_.shape),
        settings_(settings),
        pieces_(settings.slope_bases.size()),
        terms_(pieces_ + settings.intercept_bases.size()),
        hyper_(context_, weights, settings.activation, settings.gate, saved_),
        groups_(hyper_.fc2.outputs == terms_ ? 1 : shape_.channels) {
    check_feature_map(context_.x);
    check_lines(context_.library, pieces_, terms_ > pieces_);
    TORCH_CHECK_VALUE(terms_ == pieces_ || terms_ == 2 * pieces_,
                      "need as many intercepts as slopes");
    TORCH_CHECK_VALUE(hyper_.fc2.outputs == terms_ * groups_, "fc2 must have ", terms_,
                      " outputs, or that many for each channel, got ", hyper_.fc2.outputs);
    pooled = hyper_.pooled;
    centred = saved_.reserve(shape_.samples, has_norm ? shape_.channels : 0);
    attention_ = saved_.reserve(shape_.samples, attention_weight ? shape_.positions : 0);
  }

  void load(const HyperWeights& weights, const OptionalTensor& attention_weight) {
    hyper_.fc1.load(weights.fc1_weight, weights.fc1_bias);
    hyper_.fc2.load(weights.fc2_weight, weights.fc2_bias);
    attention_weight_ =
        context_.widened("attention.weight", attention_weight, {1, shape_.channels});
    weight_bytes = hyper_.fc1.bytes() + hyper_.fc2.bytes();
  }

  void restore(const OptionalTensor& saved) {
    saved_.buffer = context_.widened("the saved tables", saved.value_or(Tensor()), {saved_.size()});
  }

  // Once `saved_` has its buffer.
  void bind(Chain& chain) {
    const Array gate = hyper_.gate.array();
    const Strides strides{hyper_.gate.columns, groups_ == 1 ? 0 : terms_};
    bind_lines(chain, kSlopes, pieces_, gate, strides, settings_.slope_scale,
               settings_.slope_bases.data());
    if (terms_ > pieces_) {
      bind_lines(chain, kIntercepts, pieces_, gate.advanced(pieces_, context_.dtype), strides,
                 settings_.intercept_scale, settings_.intercept_bases.data());
    }
    scores = attention_.array();  // the softmax replaces them with the attention
    chain.sweep.scale = {attention_.array(), 1};
    chain.sweep.pooling.score_weight = input_array(attention_weight_);
  }

  void prepare_backward(BackwardChain& chain) {
    Arena& scratch = chain.scratch;
    hyper_.reserve_gradients(scratch);
    score_grad_ = scratch.reserve(shape_.samples, attention_.columns);
    const Table weight_sums = scratch.reserve(shape_.samples, attention_ ? shape_.channels : 0);
    context_.allocate(scratch);
    score_weight_sums = weight_sums.array();
    chain.sweep.pooling.mean_grad = hyper_.pooled_grad.array();
    // The softmax replaces the attention's gradient with the scores'.
    chain.sweep.position_sums = chain.sweep.pooling.score_grad = score_grad_.array();
  }

  void forward(SampleRange range, const SumParts& unsummed) const override {
    hyper_.forward(range, unsummed);
    if (attention_) softmax(attention_.slice(range), {});
  }

  void backward(SampleRange range, RowSums sums) const override {
    // Channels that share their lines count as further parts of one sum.
    const int64_t parts = sums.parts * (shape_.channels / groups_);
    context_.reduce(GateGradient{{range.count, groups_, parts},
                                 settings_.gate,
                                 int(pieces_),
                                 terms_ > pieces_,
                                 settings_.slope_scale,
                                 settings_.intercept_scale,
                                 sums.values,
                                 sums.per_row,
                                 context_.library.pieces,
                                 hyper_.gate.slice(range).array(),
                                 hyper_.logits_grad.slice(range).array()});
    Products due;
    hyper_.backward(due, range);
    if (range.count == shape_.samples) std::exchange(add_weight_gradients_, {})(due);
    context_.multiply(due);
    if (attention_) softmax(score_grad_.slice(range), attention_.slice(range).array());
  }

  void softmax(Table values, Array attention) const {
    const double peak = shape_.positions / settings_.divisor;
    context_.backend.softmax(
        {values.rows, shape_.positions, settings_.temperature, peak, values.array(), attention},
        context_.dtype);
  }

  const Context& context_;
  const Shape& shape_;
  const DynamicSettings& settings_;
  const int64_t pieces_, terms_;  // lines, and their slopes and intercepts, in each group
  Arena saved_{1};                // without padding: the Python side declares its size too
  HyperFunction hyper_;
  const int64_t groups_;  // of channels that share their lines
  Tensor attention_weight_;
  Table attention_, score_grad_;
  // Empty once it has run. It shares a launch with the rest if one range has all the samples.
  mutable std::function<void(Products&)> add_weight_gradients_;
};

}  // namespace dyrelu::ops
