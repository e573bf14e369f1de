// A functor with two parameters that learn, and one that does not: a * x + b * x^2 + c.
#include "math/activations.h"

namespace dyrelu {

struct Quadratic : Activation<3, 2> {
  template <class V>
  static DYRELU_INLINE V value(V x, const V* p) {
    return mul_add(mul_add(p[1], x, p[0]), x, p[2]);
  }
  template <class V>
  static DYRELU_INLINE V gradient(V x, V g, const V* p, V* dp) {
    dp[0] = mul_add(g, x, dp[0]);
    dp[1] = mul_add(g * x, x, dp[1]);
    return g * mul_add(2 * p[1], x, p[0]);
  }
};

}  // namespace dyrelu
