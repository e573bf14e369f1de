// The loops over one sample's positions that backend/softmax.h asks for.
#pragma once

#include <algorithm>

#include "backend/softmax.h"
#include "cpu/memory.h"

namespace dyrelu::cpu {

template <class W>
class SoftmaxRow {
 public:
  using V = Vector<W>;

  SoftmaxRow(const Softmax& s, int64_t sample)
      : positions_(s.positions),
        values_(s.values.as<W>() + sample * positions_),
        attention_((s.attention ? s.attention : s.values).as<W>() + sample * positions_) {}

  W largest() const {
    V tops = Math<V>::splat(values_[0]);
    for_each_vector<W>(0, positions_, [&](int64_t at, auto count) {
      tops = Math<V>::at_least(tops, padded(load(values_ + at, count), count, tops));
    });
    W top = tops[0];
    for (int lane = 1; lane < kLanes<W>; ++lane) top = std::max(top, tops[lane]);
    return top;
  }

  template <class F>
  W sum(F f) const {
    constexpr int64_t kRun = 64 * kLanes<W>;  // before float64 takes over
    double total = 0;
    for (int64_t first = 0; first < positions_; first += kRun) {
      V sums{};
      for_each_vector<W>(first, std::min(first + kRun, positions_), [&](int64_t at, auto count) {
        sums += padded(f(load(values_ + at, count), load(attention_ + at, count)), count, V{});
      });
      W part;
      sum_lanes<1>(&sums, &part);
      total += part;
    }
    return W(total);
  }

  template <class F>
  void replace(F f) const {
    for_each_vector<W>(0, positions_, [&](int64_t at, auto count) {
      store(values_ + at, f(load(values_ + at, count), load(attention_ + at, count)), count);
    });
  }

 private:
  static V padded(V v, AllLanes, V) { return v; }
  static V padded(V v, int count, V padding) { return lane_numbers<W>() < W(count) ? v : padding; }

  const int64_t positions_;
  W* const values_;
  const W* const attention_;
};

}  // namespace dyrelu::cpu
