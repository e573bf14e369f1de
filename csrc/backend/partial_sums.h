// Sums that several workers share. They write disjoint parts, and a later step adds those in a
// fixed order: there are no atomics, and every run gives the same bits.
#pragma once

#include "backend/reduction.h"
#include "math/sweep.h"

namespace dyrelu {

// Device memory that lasts, in stream order, until the parts in it have been added up.
struct Workspace {
  virtual Array allocate(int64_t wide_numbers) = 0;

 protected:
  ~Workspace() = default;
};

// Adds up parts (outer, terms, inner, width), from column 0 of `width`, into sums (outer, inner).
struct SumParts {
  Extent extent;
  int64_t width;
  Array parts, sums;

  template <class W, class Team>
  DYRELU_DEVICE_INLINE void run(int64_t o, int64_t i, const Team& team) const {
    const auto total = team.template sum<1>(extent.terms, [&](int64_t t, double* totals) {
      totals[0] += parts.as<W>()[((o * extent.terms + t) * extent.inner + i) * width];
    });
    if (team.leads()) sums.as<W>()[o * extent.inner + i] = W(total[0]);
  }
};

// The steps that add up what a sweep left in parts. One with no `sums` is not needed.
struct PartialSums {
  SumParts sums{}, position_sums{};
};

// Into how many parts a sweep cuts each sum.
struct Parts {
  int64_t of_sums = 1;           // sums are written as (samples, parts, channels, sums)
  int64_t of_position_sums = 1;  // and position sums as (samples, parts, positions)
};

// Redirects the sweep's sums to new tables for their parts.
inline PartialSums split_sums(Sweep& s, int64_t sums_per_channel, Parts parts,
                              Workspace& workspace) {
  const auto redirect = [&](Array& target, int64_t count, int64_t length) {
    const Array total = target;
    if (!total || count == 1 || length == 0) return SumParts{};
    target = workspace.allocate(s.shape.samples * count * length);
    return SumParts{{s.shape.samples, length, count}, 1, target, total};
  };
  return {redirect(s.sums, parts.of_sums, s.shape.channels * sums_per_channel),
          redirect(s.position_sums, parts.of_position_sums, s.shape.positions)};
}

// The Backward pass's sums, (samples, parts, channels, per_row), for a step that adds up the parts.
struct RowSums {
  Array values;
  int64_t per_row, parts = 1;
};

// A table (samples, parts, channels) of centred Moments.
struct PartialMoments {
  Array records;
  int64_t samples = 0, parts = 0;
};

constexpr int kNumbersPerMoments = 4;

}  // namespace dyrelu
