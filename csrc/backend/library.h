// A kernel library holds the sweeps of one activation, for one element type and one back end. Each
// is a shared object of its own, so that a program compiles only those that it uses.
#pragma once

#include "math/number.h"

namespace dyrelu {

enum class Loops { kCpu, kCuda };

// What the ops need to know of a library. Each back end extends this with its own entry point.
struct Library {
  Loops loops;
  DType dtype;
  int parameters, learnable, pieces;  // as in math/activations.h
  bool gradient_from_output;
};

template <class Act, class T>
constexpr Library describe_library(Loops loops) {
  return {loops,           kDTypeOf<T>,  Act::kParameters,
          Act::kLearnable, Act::kPieces, Act::kGradientFromOutput};
}

}  // namespace dyrelu

// The one symbol that a library exports.
extern "C" __attribute__((visibility("default"))) const dyrelu::Library* dyrelu_library();
