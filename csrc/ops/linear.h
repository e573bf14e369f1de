// The hyper-function's linear layers, forward and backward, on contiguous matrices.
#pragma once

#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/sum.h>

#include "ops/frame.h"

namespace dyrelu::ops {

// Some samples' rows of a (samples, width) table. Unlike a view, it costs nothing to make.
struct Rows {
  const Tensor& table;
  int64_t first, count;

  int64_t width() const { return table.size(1); }
  Array array() const {
    return {input_array(table).as<char>() + first * width() * table.itemsize()};
  }
  Tensor view() const { return count == table.size(0) ? table : table.narrow(0, first, count); }
};

// Small products run on the back end's kernel, with their epilogue. Large ones go to ATen, and the
// kernel applies the epilogue alone.
class Linear {
 public:
  Linear(const Frame& frame, Tensor weight, Tensor bias)
      : frame_(frame), weight_(std::move(weight)), bias_(std::move(bias)) {}

  int64_t inputs() const { return weight_.size(1); }
  int64_t outputs() const { return weight_.size(0); }

  // `in_parts` is the fold, if any, that has yet to write `in`.
  void forward(Rows in, Epilogue epilogue, Rows out, const SumParts& in_parts = {}) const {
    Product p{in.count,
              outputs(),
              inputs(),
              {in.array(), inputs(), 1},
              {input_array(weight_), inputs(), 1},
              input_array(bias_)};
    p.epilogue = epilogue;
    p.left_parts = in_parts;
    run(p, out, [&](Tensor to) { at::addmm_out(to, bias_, in.view(), weight_.t()); });
  }

  // With `relu_output`, the gradient goes on through the ReLU that gave the layer its input.
  void input_gradient(Rows out_grad, const Rows* relu_output, Rows in_grad) const {
    Product p{out_grad.count,
              inputs(),
              outputs(),
              {out_grad.array(), outputs(), 1},
              {input_array(weight_), 1, inputs()}};
    if (relu_output) p.epilogue = Epilogue::kReLUGradient, p.relu_output = relu_output->array();
    run(p, in_grad, [&](Tensor to) { at::mm_out(to, out_grad.view(), weight_); });
  }

  std::pair<Tensor, Tensor> weight_and_bias_gradients(const Tensor& in,
                                                      const Tensor& out_grad) const {
    Tensor weight_grad = frame_.table(weight_.sizes()), bias_grad = frame_.table({outputs()});
    Product p{outputs(),
              inputs(),
              in.size(0),
              {input_array(out_grad), 1, outputs()},
              {input_array(in), 1, inputs()}};
    p.left_sums = array(bias_grad);
    run(p, {weight_grad, 0, outputs()}, [&](Tensor to) {
      at::mm_out(to, out_grad.t(), in);
      at::sum_out(bias_grad, out_grad, 0);
    });
    return {weight_grad, bias_grad};
  }

 private:
  template <class WithATen>
  void run(Product p, Rows out, WithATen with_aten) const {
    p.out = out.array();
    if (!frame_.is_small(p)) {
      if (p.left_parts.sums) frame_.run(std::exchange(p.left_parts, {}));
      with_aten(out.view());
      if (p.epilogue == Epilogue::kNone) return;
      p.depth = 0;
      p.addend = p.out;
      p.addend_stride = p.columns;
    }
    frame_.run(p);
  }

  const Frame& frame_;
  const Tensor weight_, bias_;
};

}  // namespace dyrelu::ops
