// The norm stage's own steps: statistics before the forward sweep, and gradients between the two
// backward ones. BatchNorm, frozen, synchronised or not, and GroupNorm differ only here.
#pragma once

#include <ATen/MemoryOverlap.h>

#include "ops/context.h"

namespace dyrelu::ops {

// Adds up a tensor, in place, over the processes that share a batch.
struct Ranks {
  int64_t rank, size;
  std::function<void(const Tensor&)> all_reduce;
};

struct NormOptions {
  int64_t groups;   // of a GroupNorm; 0 in a BatchNorm
  bool from_input;  // whether the statistics are x's own, rather than the running ones
  double eps;
  std::optional<Ranks> ranks;

  Indexing indexing() const {
    return groups ? Indexing::kBySampleAndChannel : Indexing::kByChannel;
  }
};

struct Norm {
  OptionalTensor weight, bias, running_mean, running_var, batches_tracked;
  double momentum;
  NormOptions options;
};

// The layout of a norm's tables, which forward and backward share.
class NormLayout {
 public:
  NormLayout(const Context& context, const NormOptions& options)
      : channels(context.shape.channels),
        rows(options.groups ? context.shape.samples : 1),
        groups_(options.groups) {
    TORCH_CHECK_VALUE(!groups_ || (groups_ > 0 && channels % groups_ == 0), "x's ", channels,
                      " channels must divide into ", groups_, " groups");
    TORCH_CHECK_VALUE(!groups_ || (options.from_input && !options.ranks),
                      "groups take their statistics from their own sample");
  }

  const int64_t channels, rows;

  Planes planes(Array values) const { return {values, rows * channels, groups_ ? channels : 0}; }
  Tensor checked(const Context& context, const OptionalTensor& statistics) const {
    return context.widened("the statistics", statistics.value_or(Tensor()),
                           {kStatistics, rows, channels});
  }
  NormSets sets(int64_t samples) const {
    return {samples, channels, groups_ ? channels / groups_ : 0};
  }

 private:
  const int64_t groups_;
};

class NormForward {
 public:
  // Checks all that can be wrong, so that a refused call changes nothing.
  NormForward(const Context& context, const Norm& norm)
      : context_(context),
        norm_(norm),
        layout_(context, norm.options),
        weight_(context.widened("weight", norm.weight, {layout_.channels})),
        bias_(context.widened("bias", norm.bias, {layout_.channels})),
        mean_(context.widened("running_mean", norm.running_mean, {layout_.channels})),
        variance_(context.widened("running_var", norm.running_var, {layout_.channels})),
        updates_(norm.options.from_input && mean_.defined()),
        statistics(context.empty({kStatistics, layout_.rows, layout_.channels})) {
    const NormOptions& options = norm.options;
    const bool over_batch = options.from_input && !options.groups;
    TORCH_CHECK_VALUE(mean_.defined() == variance_.defined() &&
                          (over_batch || mean_.defined() != options.from_input),
                      "running_mean and running_var go together, and with a BatchNorm only");
    TORCH_CHECK_VALUE(!over_batch || options.ranks || context.x.numel() > layout_.channels,
                      "batch statistics need more than 1 value per channel");
    TORCH_CHECK_VALUE(options.eps > 0 || (options.eps == 0 && !over_batch),
                      "eps must be positive, got ", options.eps);
    if (updates_) {
      at::assert_no_internal_overlap(*norm.running_mean);
      at::assert_no_internal_overlap(*norm.running_var);
    }
    if (const OptionalTensor& batches = norm.batches_tracked) {
      check_dense("num_batches_tracked", *batches);
      TORCH_CHECK_VALUE(over_batch && batches->numel() == 1,
                        "num_batches_tracked must be one number, of a BatchNorm in training");
      if (batches->scalar_type() == at::kLong && batches->device() == context.x.device()) {
        counter_ = batches->mutable_data_ptr<int64_t>();
      }
    }
  }

  Planes planes() const { return layout_.planes(output_array(statistics)); }

  // Writes the statistics of these samples, which in a BatchNorm are all. `over` is their sweep.
  void run(SampleRange range, const Sweep& over, NormPooling pooling) const {
    const NormOptions& options = norm_.options;
    Scratch scratch(context_);
    PartialMoments moments;
    if (options.from_input || pooling.pooled) moments = context_.backend.moments(over, scratch);
    if (pooling.pooled && moments.parts > kMaxPooledParts) {
      const Array rows = scratch.allocate(range.count * layout_.channels * kNumbersPerMoments);
      context_.reduce(
          MergeMoments{{range.count, layout_.channels, moments.parts}, moments.records, rows});
      moments = {rows, range.count, 1};
    }
    pooling.row_moments = moments;
    Tensor gathered;
    if (!options.from_input) {
      moments = {};
    } else if (options.ranks) {
      gathered = gather(moments, *options.ranks);
      moments = {input_array(gathered), options.ranks->size, 1};
    }

    const NormSets sets = layout_.sets(range.count);
    const int64_t terms = moments.parts * (options.groups ? sets.group_size : moments.samples);
    const auto running = updates_ ? output_array : input_array;
    context_.reduce(
        FinalizeStatistics{sets.extent(std::max(terms, pooling.pooled ? sets.members() : 0)),
                           sets,
                           moments,
                           gathered.defined(),
                           input_array(weight_),
                           input_array(bias_),
                           options.eps,
                           {running(mean_), running(variance_), counter_, norm_.momentum},
                           over.norm.statistics,
                           pooling});
    // What the kernel could not update in place.
    if (updates_ && !mean_.is_same(*norm_.running_mean)) norm_.running_mean->copy_(mean_);
    if (updates_ && !variance_.is_same(*norm_.running_var)) norm_.running_var->copy_(variance_);
    if (norm_.batches_tracked && !counter_) norm_.batches_tracked->add_(1);
  }

 private:
  // One thread adds a row's parts for the pool. More than this repay a step of their own.
  static constexpr int64_t kMaxPooledParts = 16;

  // Every rank's moments. Each fills its own row of a table of zeros, so the sum is exact.
  Tensor gather(const PartialMoments& own, const Ranks& ranks) const {
    TORCH_CHECK_VALUE(0 <= ranks.rank && ranks.rank < ranks.size, "rank ", ranks.rank,
                      " is not in a group of ", ranks.size);
    const int64_t width = layout_.channels * kNumbersPerMoments;
    const Tensor table = context_.empty({ranks.size, width}).zero_();
    context_.reduce(MergeMoments{{1, layout_.channels, own.samples * own.parts},
                                 own.records,
                                 output_array(table).advanced(ranks.rank * width, context_.dtype)});
    ranks.all_reduce(table);
    return table;
  }

  const Context& context_;
  const Norm& norm_;
  const NormLayout layout_;
  const Tensor weight_, bias_, mean_, variance_;
  const bool updates_;
  int64_t* counter_ = nullptr;

 public:
  const Tensor statistics;
};

class NormBackward {
 public:
  NormBackward(const Context& context, const NormOptions& options, const OptionalTensor& statistics,
               bool trains, Arena& scratch)
      : context_(context),
        options_(options),
        layout_(context, options),
        statistics_(layout_.checked(context, statistics)),
        correction_(scratch.reserve(kCorrections * layout_.rows, layout_.channels)) {
    if (!trains) return;
    weight_grad = context.empty({layout_.channels});
    bias_grad = context.empty({layout_.channels});
  }

  NormStage stage() const {
    return {layout_.planes(input_array(statistics_)), layout_.planes(correction_.array())};
  }

  // Writes the correction to x's gradient for `samples` samples, if `correction` has a place for
  // it. A BatchNorm's are all the samples, and the same step gives its parameters' gradients.
  void run(int64_t samples, const NormSums& sums, const Planes& correction) const {
    const bool with_parameters = !options_.groups && weight_grad.defined();
    if (!with_parameters && !correction.values) return;
    finalize(layout_.sets(samples), sums, with_parameters, correction);
  }

  // The correction is linear in each rank's sums.
  void share_correction() const {
    if (options_.ranks) options_.ranks->all_reduce(correction_.view());
  }

  // After run() has seen all the samples.
  void finish(const NormSums& sums) const {
    if (!options_.groups || !weight_grad.defined()) return;
    finalize({context_.shape.samples, layout_.channels, 0}, sums, true, {});
  }

  Tensor weight_grad, bias_grad;

 private:
  void finalize(NormSets sets, const NormSums& sums, bool with_parameters,
                const Planes& correction) const {
    const auto place = [&](const Tensor& t) { return with_parameters ? output_array(t) : Array{}; };
    context_.reduce(FinalizeGradients{sets.extent(sets.members() * sums.sums.parts), sets, sums,
                                      place(weight_grad), place(bias_grad), correction});
  }

  const Context& context_;
  const NormOptions& options_;
  const NormLayout layout_;
  const Tensor statistics_;
  const Table correction_;
};

}  // namespace dyrelu::ops
