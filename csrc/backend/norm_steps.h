// The reductions of a norm: from partial moments to statistics, and from sums to gradients.
#pragma once

#include "backend/partial_sums.h"
#include "math/moments.h"

namespace dyrelu {

// Which (sample, channel) rows share their statistics. Set (o, i) is channel i over all samples in
// a BatchNorm, and group i of sample o in a GroupNorm.
struct NormSets {
  int64_t samples, channels;
  int64_t group_size;  // 0 in a BatchNorm

  Extent extent(int64_t terms) const {
    return group_size ? Extent{samples, channels / group_size, terms} : Extent{1, channels, terms};
  }
  DYRELU_INLINE int64_t members() const { return group_size ? group_size : samples; }
  // The members that have an entry of their own in the statistics: a BatchNorm's share one.
  DYRELU_INLINE int64_t entries() const { return group_size ? group_size : 1; }
  DYRELU_INLINE int64_t sample(int64_t o, int64_t member) const { return group_size ? o : member; }
  DYRELU_INLINE int64_t channel(int64_t i, int64_t member) const {
    return group_size ? i * group_size + member : i;
  }
};

// Merges record(t), for each of `terms`, about the first one's pivot. With `twice` it does so again
// about the mean that it found. That is needed if float64 has no digits to spare over W, or if the
// first record may be empty.
template <class Team, class Record>
DYRELU_DEVICE_INLINE Moments<double> merge_records(const Team& team, int64_t terms, bool twice,
                                                   Record record) {
  Moments<double> total{0, record(0).pivot, 0, 0};
  DYRELU_NO_UNROLL
  for (int round = 0; round <= int(twice); ++round) {
    const double pivot = total.count > 0 ? total.pivot + total.sum / total.count : total.pivot;
    const auto sums = team.template sum<3>(terms, [&](int64_t t, double* totals) {
      const auto narrow = record(t);
      Moments<double> part{narrow.count, narrow.pivot, narrow.sum, narrow.squares};
      part.move_pivot(pivot);
      totals[0] += part.count, totals[1] += part.sum, totals[2] += part.squares;
    });
    total = {sums[0], pivot, sums[1], sums[2]};
  }
  return total;
}

// Merges Moments (outer, terms, inner) into (outer, inner).
struct MergeMoments {
  Extent extent;
  Array parts, merged;

  template <class W, class Team>
  DYRELU_DEVICE_INLINE void run(int64_t o, int64_t i, const Team& team) const {
    const Moments<W>* first = parts.as<Moments<W>>() + o * extent.terms * extent.inner + i;
    Moments<double> total = merge_records(team, extent.terms, sizeof(W) == 8,
                                          [&](int64_t t) { return first[t * extent.inner]; });
    if (!team.leads()) return;
    total.move_pivot(W(total.pivot + total.sum / total.count));
    merged.as<Moments<W>>()[o * extent.inner + i] = {W(total.count), W(total.pivot), W(total.sum),
                                                     W(total.squares)};
  }
};

// A BatchNorm's buffers. Any may be missing.
struct RunningStatistics {
  Array mean, variance;
  int64_t* batches_tracked;
  double momentum;
};

// The means over positions that DY-ReLU needs after a norm, all (samples, channels). They follow
// from each row's moments, and so cost no sweep.
struct NormPooling {
  PartialMoments row_moments;
  Array residual_mean;  // optional
  Array centred;        // written: of x - mean
  Array pooled;         // written: of the activation's input
  double per_position;
};

// Writes the statistics: from `moments` if there are any, which then also update the running
// statistics, and else from those.
struct FinalizeStatistics {
  Extent extent;
  NormSets sets;
  PartialMoments moments;
  bool from_ranks;  // the moments' samples are processes, of which some may have had no data
  Array weight, bias;
  double eps;
  RunningStatistics running;
  Planes statistics;
  NormPooling pooling;  // optional

  template <class W, class Team>
  DYRELU_DEVICE_INLINE void run(int64_t o, int64_t i, const Team& team) const {
    double count = 0, mean_error = 0, variance;
    W mean;
    if (moments.records) {
      const Moments<double> total = merge<W>(o, i, team);
      const double shift = total.sum / total.count;
      count = total.count;
      mean = W(total.pivot + shift);
      mean_error = (total.pivot - mean) + shift;
      variance = Math<double>::at_least(total.squares / count - shift * shift, 0);
      if (team.leads()) update_running<W>(i, total.pivot + shift, variance * count / (count - 1));
    } else {
      mean = running.mean.as<W>()[i];
      variance = running.variance.as<W>()[i];
    }
    const double inverse_std = 1 / ::sqrt(variance + eps);
    const auto gain = [&](int64_t c) { return (weight ? weight.as<W>()[c] : 1) * inverse_std; };
    const auto offset = [&](int64_t c) {
      return (bias ? bias.as<W>()[c] : 0) - mean_error * gain(c);
    };

    team.for_each(sets.entries(), [&](int64_t member) {
      const int64_t c = sets.channel(i, member);
      statistics.at<W>(kMean, o, c) = mean;
      statistics.at<W>(kGain, o, c) = W(gain(c));
      statistics.at<W>(kOffset, o, c) = W(offset(c));
      statistics.at<W>(kInverseStd, o, c) = W(inverse_std);
      statistics.at<W>(kMeanError, o, c) = W(mean_error);
      statistics.at<W>(kCount, o, c) = W(count);
    });
    team.for_each(pooling.pooled ? sets.members() : 0, [&](int64_t member) {
      const int64_t c = sets.channel(i, member), row = sets.sample(o, member) * sets.channels + c;
      const int64_t parts = pooling.row_moments.parts;
      const Moments<W>* own = pooling.row_moments.records.as<Moments<W>>() + (row - c) * parts + c;
      double centred = 0;
      for (int64_t part = 0; part < parts; ++part, own += sets.channels) {
        centred += (double(own->pivot) - mean) * own->count + own->sum;
      }
      centred *= pooling.per_position;
      const double residual = pooling.residual_mean ? pooling.residual_mean.as<W>()[row] : 0;
      pooling.centred.as<W>()[row] = W(centred);
      pooling.pooled.as<W>()[row] = W(centred * gain(c) + offset(c) + residual);
    });
  }

  template <class W, class Team>
  DYRELU_DEVICE_INLINE Moments<double> merge(int64_t o, int64_t i, const Team& team) const {
    const int64_t channels = sets.channels, width = sets.entries();
    const int64_t rows = sets.group_size ? moments.parts : moments.samples * moments.parts;
    const Moments<W>* first = moments.records.as<Moments<W>>() + o * rows * channels + i * width;
    return merge_records(team, rows * width, sizeof(W) == 8 || from_ranks, [&](int64_t t) {
      return first[width == 1 ? t * channels : t / width * channels + t % width];
    });
  }

  template <class W>
  DYRELU_INLINE void update_running(int64_t c, double mean, double variance) const {
    const auto blend = [&](W& old, double batch) {
      old = W((1 - running.momentum) * old + running.momentum * batch);
    };
    if (running.mean) blend(running.mean.as<W>()[c], mean);
    if (running.variance) blend(running.variance.as<W>()[c], variance);
    if (running.batches_tracked && c == 0) ++*running.batches_tracked;
  }
};

// For each (sample, channel) row, the sums over positions from which a norm's gradients follow.
struct NormSums {
  RowSums sums;                // whose last two are the norm's
  Array pooled_grad, centred;  // under DY-ReLU, what its pool adds to those two
  Planes statistics;

  struct Row {
    double bias, weight;  // the row's share of their gradients
  };

  template <class W>
  DYRELU_INLINE Row row(int64_t n, int64_t part, int64_t c, int64_t channels) const {
    const int64_t at = n * channels + c;
    const W* pair =
        sums.values.as<W>() + ((n * sums.parts + part) * channels + c + 1) * sums.per_row - 2;
    double grad = pair[0], moment = pair[1];
    if (pooled_grad && part == 0) {
      grad += pooled_grad.as<W>()[at];
      moment += double(pooled_grad.as<W>()[at]) * centred.as<W>()[at];
    }
    moment -= statistics.at<W>(kMeanError, n, c) * grad;
    return {grad, moment * statistics.at<W>(kInverseStd, n, c)};
  }
};

// Sums the rows of each set, and writes what it is given a place for. In a BatchNorm one step does
// for everything. A GroupNorm's weight and bias take a second one, over a BatchNorm's sets.
struct FinalizeGradients {
  Extent extent;
  NormSets sets;
  NormSums sums;
  Array weight_grad, bias_grad;
  Planes correction;

  template <class W, class Team>
  DYRELU_DEVICE_INLINE void run(int64_t o, int64_t i, const Team& team) const {
    const Planes& statistics = sums.statistics;
    const int64_t parts = sums.sums.parts, members = sets.members();
    const auto total = team.template sum<2>(members * parts, [&](int64_t t, double* totals) {
      const int64_t member = parts == 1 ? t : (members == 1 ? 0 : t / parts);
      const int64_t n = sets.sample(o, member), c = sets.channel(i, member);
      const NormSums::Row row = sums.row<W>(n, t - member * parts, c, sets.channels);
      // A BatchNorm's members share their gain, which is applied to the totals.
      const double gain = sets.group_size ? statistics.at<W>(kGain, n, c) : 1;
      totals[0] += gain * row.bias, totals[1] += gain * row.weight;
    });
    if (weight_grad && team.leads()) {
      bias_grad.as<W>()[i] = W(total[0]);
      weight_grad.as<W>()[i] = W(total[1]);
    }
    team.for_each(correction.values ? sets.entries() : 0, [&](int64_t member) {
      const int64_t c = sets.channel(i, member);
      const auto own = [&](Statistic which) { return double(statistics.at<W>(which, o, c)); };
      double shift = 0, factor = 0;
      if (own(kCount) > 0) {
        const double share = -(sets.group_size ? 1 : own(kGain)) / own(kCount);
        factor = share * total[1] * own(kInverseStd);
        shift = share * total[0] - factor * own(kMeanError);
      }
      correction.at<W>(kShift, o, c) = W(shift);
      correction.at<W>(kFactor, o, c) = W(factor);
    });
  }
};

}  // namespace dyrelu
