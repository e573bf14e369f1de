// The whole DY-ReLU layer: pool, hyper-function, gate, attention and maximum.
#pragma once

#include "ops/linear.h"
#include "ops/norm.h"

namespace dyrelu::ops {

class DyReLU {
 public:
  static Varies varies(const Call&, bool) { return Varies::kBySampleAndChannel; }

  DyReLU(Frame& frame, const Call& call, bool has_norm)
      : frame_(frame), shape_(frame.shape()), s_(frame.sweep(Pass::kForward)) {
    read_numbers(call.numbers);
    const Tensors& given = call.tensors;
    TORCH_CHECK_VALUE(given.size() == 4 || (given.size() == 5 && !has_norm),
                      "dyrelu takes two weights with their biases, and attention or a norm");
    hidden_ = given[1].numel();
    TORCH_CHECK_VALUE(hidden_ > 0, "fc1 must have at least one output");
    groups_ = given[3].numel() == 2 * s_.pieces ? 1 : shape_.channels;
    terms_ = 2 * s_.pieces * groups_;
    fc1_.emplace(frame, frame.widened("fc1.weight", given[0], {hidden_, shape_.channels}),
                 frame.widened("fc1.bias", given[1], {hidden_}));
    fc2_.emplace(frame, frame.widened("fc2.weight", given[2], {terms_, hidden_}),
                 frame.widened("fc2.bias", given[3], {terms_}));
    if (given.size() == 4) return;
    attention_weight_ = frame.widened("attention.weight", given[4], {1, shape_.channels});
    s_.fusion = Fusion::kAttention;
    s_.attention_weight = input_array(attention_weight_);
    s_.attention_limit = 1;
  }

  Tensors forward(const std::optional<Norm>& norm) {
    const Tensor y = frame_.empty_like_x();
    const Tensor hidden = per_sample(hidden_), gate = per_sample(terms_);
    Normalisation normalised;
    if (norm) {
      normalised = normalise(frame_, *norm, true);
      use_norm(s_, normalised.statistics);
    }
    const Tensor pooled = norm ? normalised.pooled : per_sample(shape_.channels);
    const Tensor attention = attends() ? per_sample(shape_.positions) : Tensor();
    use_gate(gate);
    s_.out = y.mutable_data_ptr();
    s_.attention = array(attention);
    Sweep pool = s_;
    pool.pass = Pass::kPool;
    pool.sums = array(pooled);
    pool.position_sums = array(attention);  // the scores, until the attention replaces them

    const auto run_block = [&](int64_t first, int64_t count) {
      const auto rows = [=](const Tensor& table) { return Rows{table, first, count}; };
      const auto run_fc1 = [&](const SumParts& pool_parts) {
        fc1_->forward(rows(pooled), Epilogue::kReLU, rows(hidden), pool_parts);
      };
      norm ? run_fc1({}) : frame_.run(slice_samples(pool, first, count, 1), run_fc1);
      fc2_->forward(rows(hidden), hard_gate_ ? Epilogue::kHardGate : Epilogue::kSigmoidGate,
                    rows(gate));
      if (attends()) run_softmax(rows(attention), {});
      frame_.run(slice_samples(s_, first, count, 0));
    };
    norm ? run_block(0, shape_.samples) : frame_.for_each_block(1, weight_bytes(), run_block);

    if (norm) return {y, normalised.statistics, normalised.centred, pooled, hidden, gate};
    if (attends()) return {y, attention, pooled, hidden, gate};
    return {y, pooled, hidden, gate};
  }

  Tensors backward(const BackwardCall& call) {
    const bool has_norm = call.has_norm(), batch = call.use_batch_statistics.value_or(false);
    call.check_kept(3 + 2 * has_norm + attends());
    const auto kept = [&](const Tensor& t, int64_t width) {
      return frame_.widened("a kept tensor", t, {shape_.samples, width});
    };
    const Tensor pooled = kept(call.kept.end()[-3], shape_.channels);
    const Tensor hidden = kept(call.kept.end()[-2], hidden_), gate = kept(call.kept.back(), terms_);
    Normalisation norm;
    if (has_norm) {
      norm = {kept_statistics(frame_, call.kept[0]), kept(call.kept[1], shape_.channels), pooled};
      use_norm(s_, norm.statistics);
    }
    Tensors grads(call.needed.size());
    if (call.needed[0]) grads[0] = frame_.empty_like_x();
    Tensor attention, score_grad, attention_weight_grads;
    if (attends()) {
      attention = kept(call.kept[0], shape_.positions);
      score_grad = per_sample(shape_.positions);
      attention_weight_grads = per_sample(shape_.channels);
    }

    const int64_t width = 2 * room_ + 2 * has_norm;
    const Tensor sums = per_sample(shape_.channels * width),
                 pooled_grad = per_sample(shape_.channels);
    const Tensor group_sums = groups_ == shape_.channels ? sums : per_sample(width);
    const Tensor terms_grad = per_sample(terms_), hidden_grad = per_sample(hidden_);
    use_gate(gate);
    s_.grad = call.grad.const_data_ptr();
    s_.attention = input_array(attention);
    Sweep sum = s_, input = s_;
    sum.pass = Pass::kBackward;
    sum.sums = array(sums);
    sum.position_sums = array(score_grad);  // the attention's, until the scores' replaces it
    input.pass = Pass::kInputGradient;
    input.out = array(grads[0]).data;
    input.pooled_grad = array(pooled_grad);
    input.score_grad = array(score_grad);
    input.sums = array(attention_weight_grads);

    const auto run_block = [&](int64_t first, int64_t count) {
      const auto rows = [=](const Tensor& table) { return Rows{table, first, count}; };
      frame_.run(slice_samples(sum, first, count, width));
      if (groups_ != shape_.channels) {
        frame_.run(SumParts{
            {count, width, shape_.channels}, 1, rows(sums).array(), rows(group_sums).array()});
      }
      frame_.run(GateGradient{{},
                              {1, count * groups_},
                              width,
                              s_.pieces,
                              room_,
                              rows(group_sums).array(),
                              rows(gate).array(),
                              rows(terms_grad).array(),
                              s_.slope_scale,
                              s_.intercept_scale,
                              hard_gate_});
      const Rows relu_output = rows(hidden);
      fc2_->input_gradient(rows(terms_grad), &relu_output, rows(hidden_grad));
      fc1_->input_gradient(rows(hidden_grad), nullptr, rows(pooled_grad));
      if (attends()) run_softmax(rows(score_grad), rows(attention).array());
      NormGradients norm_grads;
      if (has_norm) {
        norm_grads = norm_gradients(frame_, norm, sums, pooled_grad, batch);
        grads[5] = norm_grads.weight;
        grads[6] = norm_grads.bias;
        input.norm_correction = array(norm_grads.correction);
      }
      if (input.out || input.sums) frame_.run(slice_samples(input, first, count, 1));
    };
    has_norm ? run_block(0, shape_.samples) : frame_.for_each_block(2, weight_bytes(), run_block);

    if (call.needed[1] || call.needed[2]) {
      std::tie(grads[1], grads[2]) = fc1_->weight_and_bias_gradients(pooled, hidden_grad);
    }
    if (call.needed[3] || call.needed[4]) {
      std::tie(grads[3], grads[4]) = fc2_->weight_and_bias_gradients(hidden, terms_grad);
    }
    if (attends() && call.needed[5]) {
      grads[5] = frame_.table(attention_weight_.sizes());
      frame_.run(SumParts{
          {1, shape_.channels, shape_.samples}, 1, array(attention_weight_grads), array(grads[5])});
    }
    return grads;
  }

 private:
  bool attends() const { return attention_weight_.defined(); }
  int64_t weight_bytes() const {
    return hidden_ * (shape_.channels + terms_) * wide_bytes(s_.dtype);
  }
  Tensor per_sample(int64_t width) const { return frame_.table({shape_.samples, width}); }

  void run_softmax(Rows values, Array attention) const {
    frame_.run(Softmax{values.count, shape_.positions, temperature_, shape_.positions / divisor_,
                       values.array(), attention});
  }

  // hard gate, lambda_a, lambda_b, temperature, divisor, K initial slopes, K initial intercepts
  void read_numbers(const std::vector<double>& numbers) {
    constexpr int kOptions = 5;
    TORCH_CHECK_VALUE(numbers.size() > kOptions && (numbers.size() - kOptions) % 2 == 0,
                      "dyrelu takes 5 + 2K numbers, got ", numbers.size());
    room_ = use_max_affine(s_, (numbers.size() - kOptions) / 2);
    hard_gate_ = numbers[0] != 0;
    s_.slope_scale = numbers[1];
    s_.intercept_scale = numbers[2];
    temperature_ = numbers[3];
    divisor_ = numbers[4];
    for (int k = 0; k < room_; ++k) {
      const int from = kOptions + std::min(k, s_.pieces - 1);
      s_.slope_base[k] = numbers[from];
      s_.intercept_base[k] = numbers[from + s_.pieces];
    }
  }

  void use_gate(const Tensor& gate) {
    s_.slopes = s_.intercepts = {input_array(gate), terms_, groups_ == 1 ? 0 : 2 * s_.pieces};
    s_.intercepts.values.data = s_.slopes.values.as<char>() + s_.pieces * gate.itemsize();
  }

  Frame& frame_;
  const Shape shape_;
  Sweep s_;
  int64_t hidden_, groups_, terms_;
  int room_;
  bool hard_gate_;
  std::optional<Linear> fc1_, fc2_;
  double temperature_, divisor_;
  Tensor attention_weight_;
};

}  // namespace dyrelu::ops
