// The kernel for tensors whose positions are adjacent.
//
// A team of 1 to 32 lanes takes a segment of a (sample, channel) row. Packs are aligned in memory,
// not in the row: where rows are 49 elements long, the first and last pack of each also hold some
// of its neighbours, which are read and ignored.
#pragma once

#include <algorithm>
#include <numeric>

#include "cuda/collectives.cuh"
#include "cuda/pack.cuh"

namespace dyrelu::cuda {

struct PlanarPlan {
  int lane_bits;      // a team has 2^lane_bits lanes
  int length;         // elements in a segment
  unsigned segments;  // in a row
  // With attention, a team takes the same positions of `rows` rows, and keeps what goes by position
  // in registers. The rows are `period` channels apart, so that their packs line up.
  int rows, period;
  unsigned teams_per_segment;
  bool aligned;
};

template <class P>
constexpr bool kGoesByPosition = P::kReadsScale || P::kSumsPositions;

template <class P>
constexpr bool kManyNumbers = P::kParameters + P::kSums > kPlanarMaxCappedNumbers;

// Packs of each tensor that a thread loads before it uses the first.
template <class P>
constexpr int kPlanarUnroll =
    P::kReadsResidual || (P::kReadsGrad && (!kGoesByPosition<P> || kManyNumbers<P>)) ? 1 : 2;

// The blocks that must fit on a multiprocessor, which caps the registers at 64, 128 or not at all.
// Left to choose for itself, the compiler spills to reach the next step of occupancy.
template <class P, class T>
constexpr int kPlanarMinBlocks =
    sizeof(T) == 8 || kManyNumbers<P> || (P::kSumsPositions && P::kReadsGrad)
        ? 1
        : (kGoesByPosition<P> || P::kLongFormula || (P::kReadsResidual && P::kReadsGrad) ? 512
                                                                                         : 1024) /
              kPlanarThreads;

// This thread's share of the tensor.
template <class P, class T>
struct Segment {
  static constexpr int kPack = kPackBytes / sizeof(T), kUnroll = kPlanarUnroll<P>;

  int lanes, lane;
  int stride;  // elements between a lane's packs
  unsigned team, index;
  int64_t first_channel;  // may be past the last one
  int64_t origin;         // its first position: negative if its first pack precedes the row
  int begin, end;         // its own elements, counted from the origin

  __device__ __forceinline__ Segment(const Shape& shape, const PlanarPlan& plan) {
    lanes = 1 << plan.lane_bits, lane = threadIdx.x & (lanes - 1), stride = lanes * kPack;
    const unsigned item =
        blockIdx.x * (kPlanarThreads >> plan.lane_bits) + (threadIdx.x >> plan.lane_bits);
    team = item / plan.segments, index = item - team * plan.segments;
    first_channel = team;
    if constexpr (kGoesByPosition<P>) {
      const unsigned phase = team & (plan.period - 1);
      first_channel = int64_t(team - phase) * plan.rows + phase;
    }
    origin = int64_t(index) * plan.length - (row_start(shape, first_channel) & (kPack - 1));
    begin = origin < 0 ? int(-origin) : 0;
    const int64_t left = team < plan.teams_per_segment ? shape.positions - origin : 0;
    end = left < plan.length ? int(left) : plan.length;
  }

  static __device__ __forceinline__ int64_t row_start(const Shape& shape, int64_t c) {
    return (int64_t(blockIdx.y) * shape.channels + c) * shape.positions;
  }
  __device__ __forceinline__ int64_t sums_row(const PlanarPlan& plan) const {
    return int64_t(blockIdx.y) * plan.segments + index;
  }

  // Calls visit(index of the first element, packs) for each round of loads from channel c's row.
  // The first pack of a round has at least one element of the segment.
  template <class Visitor>
  __device__ __forceinline__ void for_each_round(const Sweep& s, const PlanarPlan& plan, int64_t c,
                                                 Visitor visit) const {
    const int64_t start = row_start(s.shape, c) + origin;
    // Only at the very end of the tensor can a pack reach past its memory.
    const bool whole = plan.aligned && start + ((end + kPack - 1) & -kPack) <= s.shape.elements();
    DYRELU_NO_UNROLL
    for (int first = lane * kPack; first < end; first += kUnroll * stride) {
      InFlight<P, T, kPack, kUnroll> packs;
      DYRELU_UNROLL
      for (int u = 0; u < kUnroll; ++u) {
        const int at = first + u * stride;
        packs.masks[u] = elements_between<kPack>(begin - at, end - at);
      }
      packs.load(s, start + first, stride, whole);
      visit(start + first, packs);
    }
  }
};

template <class P, class T>
static __global__ void __launch_bounds__(kPlanarThreads, (kPlanarMinBlocks<P, T>))
    planar_kernel(const Sweep s, const PlanarPlan plan) {
  using W = Wide<T>;
  constexpr int kPack = kPackBytes / sizeof(T), kUnroll = kPlanarUnroll<P>;
  const int64_t n = blockIdx.y, channels = s.shape.channels, positions = s.shape.positions;
  const Segment<P, T> segment(s.shape, plan);

  // A pass that goes by position has one round in each row.
  W scale[kUnroll][kPack] = {}, score_grad[kUnroll][kPack] = {};
  W position_sums[kUnroll][kPack] = {};
  const auto for_each_position = [&](auto visit) {
    DYRELU_UNROLL
    for (int u = 0; u < kUnroll; ++u) {
      DYRELU_UNROLL
      for (int i = 0; i < kPack; ++i) {
        const int at = u * segment.stride + segment.lane * kPack + i;
        if (segment.begin <= at && at < segment.end) visit(u, i, segment.origin + at);
      }
    }
  };
  if constexpr (P::kReadsScale) {
    for_each_position([&](int u, int i, int64_t position) {
      scale[u][i] = s.scale.limited(s.scale.values.as<W>()[n * positions + position]);
      if constexpr (P::kReadsScoreGrad)
        score_grad[u][i] = s.pooling.score_grad.as<W>()[n * positions + position];
    });
  }

  // A team without a row runs on, since the shuffles need the whole warp.
  int64_t c = segment.first_channel;
  DYRELU_NO_UNROLL
  for (int row = 0; row < (kGoesByPosition<P> ? plan.rows : 1); ++row, c += plan.period) {
    W sums[at_least_one(P::kSums)] = {};
    if (c < channels) {
      W p[at_least_one(P::kParameters)];
      P::load(s, ChannelReader<W>{n, c}, p);
      segment.for_each_round(s, plan, c, [&](int64_t start, const auto& packs) {
        DYRELU_UNROLL
        for (int u = 0; u < kUnroll; ++u) {
          W out[kPack], residual_grad[kPack];
          DYRELU_UNROLL
          for (int i = 0; i < kPack; ++i) {
            Inputs<W> in = packs.inputs(u, i, scale[u][i], score_grad[u][i]);
            // A neighbouring row's elements must not reach the sums.
            if (P::kSums > 0 && !(packs.masks[u] >> i & 1)) in.x = in.grad = in.residual = 0;
            const Results<W> results = P::apply(in, p, sums);
            out[i] = results.out, residual_grad[i] = results.residual_grad;
            position_sums[u][i] += results.position_term;
          }
          packs.store(s, u, start + u * segment.stride, out, residual_grad, plan.aligned);
        }
      });
      P::finish(p, sums);
    }
    if (P::kSums > 0 && s.sums) {
      sum_over_lanes<at_least_one(P::kSums)>(sums, segment.lanes);
      if (segment.lane == 0 && c < channels) {
        W* out = s.sums.as<W>() + (segment.sums_row(plan) * channels + c) * P::kSums;
        DYRELU_UNROLL
        for (int j = 0; j < P::kSums; ++j) out[j] = sums[j];
      }
    }
  }

  if constexpr (P::kSumsPositions) {
    W* out = s.position_sums.as<W>() + (n * plan.teams_per_segment + segment.team) * positions;
    for_each_position([&](int u, int i, int64_t position) { out[position] = position_sums[u][i]; });
  }
}

template <class P, class T>
Grid<PlanarPlan> plan_planar(Stream stream, const Sweep& s, bool sums) {
  constexpr int64_t kPack = kPackBytes / sizeof(T), kUnroll = kPlanarUnroll<P>;
  const auto [samples, channels, positions, channels_last] = s.shape;
  PlanarPlan plan{};
  plan.aligned = starts_on_packs(s);
  // Rows start at multiples of this within a pack.
  const int64_t row_alignment = samples * channels == 1 ? kPack : std::gcd(positions, kPack);
  const int64_t packs = ceil_div(positions + kPack - row_alignment, kPack);
  int64_t lanes, steps = 1;
  if constexpr (kGoesByPosition<P>) {
    lanes = round_up_to_power_of_2(ceil_div(packs, kUnroll), kWarp);
    plan.period = int(kPack / row_alignment);
    const int64_t waves = samples * channels * packs / kUnroll / threads_to_fill(stream);
    const int64_t per_phase = ceil_div(channels, plan.period);
    plan.rows =
        int(even_chunk(per_phase, std::clamp(waves, kPlanarMinSharedRows, kPlanarMaxSharedRows)));
    plan.teams_per_segment = grid_extent(plan.period * ceil_div(per_phase, plan.rows));
  } else {
    lanes = round_up_to_power_of_2(ceil_div(packs, kPlanarMinPacksPerLane), kWarp);
    const int64_t row_steps = ceil_div(packs, lanes * kUnroll);
    const int64_t usual = kPlanarPacksPerThread / kUnroll;
    steps = sums ? steps_per_part(stream, row_steps, samples * channels * lanes, usual)
                 : even_chunk(row_steps, usual);
    plan.period = plan.rows = 1;
    plan.teams_per_segment = grid_extent(channels);
  }
  while (1 << plan.lane_bits < lanes) ++plan.lane_bits;
  plan.length = int(steps * lanes * kUnroll * kPack);
  plan.segments = grid_extent(ceil_div(packs * kPack, plan.length));
  const unsigned teams = grid_extent(int64_t(plan.teams_per_segment) * plan.segments);
  return {plan,
          grid_extent(ceil_div(teams, kPlanarThreads >> plan.lane_bits)),
          kPlanarThreads,
          {plan.segments, plan.teams_per_segment}};
}

template <class P, class T>
PartialSums launch_planar(Stream stream, Sweep s, Workspace& workspace) {
  const auto grid = plan_planar<P, T>(stream, s, P::kSums > 0 && s.sums);
  const PartialSums partial = split_sums(s, P::kSums, grid.parts, workspace);
  launch_sweep(stream, planar_kernel<P, T>, grid, s, P::kSums);
  return partial;
}

}  // namespace dyrelu::cuda
