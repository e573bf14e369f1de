// A reduction is a small step between sweeps, such as finalizing a norm's statistics. It is a
// struct with an `extent`, whose run<W>(o, i, team) makes output (o, i) from tables of type W.
//
// The team is the threads that share an output: one on a CPU, up to a block on a GPU.
//
//   team.sum<K>(terms, add)   calls add(t, totals) for each term, and gives every thread the K
//                             totals, in float64. All threads must reach it.
//   team.for_each(count, f)   calls f(t) for each t, in one thread
//   team.leads()              is true in one thread
#pragma once

#include "math/tensors.h"

namespace dyrelu {

struct Extent {
  int64_t outer = 1, inner = 1;
  int64_t terms = 0;  // the most for one output, which sets the size of a team
};

template <int kCount>
struct Totals {
  double values[kCount];

  DYRELU_INLINE double operator[](int i) const { return values[i]; }
};

}  // namespace dyrelu
