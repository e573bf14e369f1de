// Binds the slopes or the intercepts of some lines to a piecewise functor's parameters.
#pragma once

#include "ops/chain.h"

namespace dyrelu::ops {

enum LineTerm { kSlopes, kIntercepts };

inline void check_lines(const Library& library, int64_t pieces, bool takes_intercepts) {
  TORCH_CHECK_VALUE(1 <= pieces && pieces <= library.pieces &&
                        library.parameters == library.pieces * (1 + takes_intercepts),
                    "these kernels are not for ", pieces, " lines");
}

// Piece k's term is bases[k] + scale * table[n, c, k], or just its base if there is no table. The
// functor may have more pieces. Those repeat the last one, which they therefore never beat.
inline void bind_lines(Chain& chain, LineTerm term, int64_t pieces, Array table, Strides strides,
                       double scale = 1, const double* bases = nullptr) {
  const int compiled = chain.context.library.pieces;
  for (int k = 0; k < compiled; ++k) {
    const int64_t from = std::min<int64_t>(k, pieces - 1);
    chain.sweep.parameters[term * compiled + k] = {table.advanced(from, chain.context.dtype),
                                                   strides, bases ? bases[from] : 0, scale};
  }
}

}  // namespace dyrelu::ops
