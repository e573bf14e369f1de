// The mean and variance of some numbers, in a form that can be merged without cancellation.
#pragma once

#include "math/number.h"

namespace dyrelu {

// Sums of x - pivot and of its square. The variance cancels unless the pivot is near the mean, and
// no pivot that is picked beforehand is near it for all data. So a loop adds a few elements at a
// time, and recentres in between.
template <class V>
struct alignas(16) alignas(V) Moments {
  V count, pivot, sum, squares;

  // Adds sums that were taken about this pivot.
  DYRELU_INLINE void add(V more_count, V more_sum, V more_squares) {
    count += more_count;
    sum += more_sum;
    squares += more_squares;
  }

  DYRELU_INLINE void move_pivot(V to) {
    const V step = to - pivot, moved_sum = mul_add(-count, step, sum);
    squares = mul_add(-step, sum + moved_sum, squares);
    sum = moved_sum;
    pivot = to;
  }

  // Needs a count above 0.
  DYRELU_INLINE void recentre() { move_pivot(mul_add(sum, Math<V>::reciprocal(count), pivot)); }

  // Merges two that are centred, or empty.
  DYRELU_INLINE void operator+=(Moments other) {
    if (other.count == 0) return;
    const V share = other.count * Math<V>::reciprocal(count + other.count);
    move_pivot(count == 0 ? other.pivot : mul_add(other.pivot - pivot, share, pivot));
    other.move_pivot(pivot);
    add(other.count, other.sum, other.squares);
  }
};

// Adds one element's x - pivot to the sums of a batch.
template <class V>
DYRELU_INLINE void add_deviation(V deviation, V& sum, V& squares) {
  sum += deviation;
  squares = mul_add(deviation, deviation, squares);
}

}  // namespace dyrelu
