// The kernel for tensors whose positions are adjacent.
//
// A team of 1 to 32 lanes takes a segment of a (sample, channel) row. Packs are aligned in memory,
// not in the row: where rows are 49 elements long, the first and last pack of each also hold some
// of its neighbours, which are read and ignored.
#pragma once

#include <algorithm>
#include <numeric>

#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"

namespace dyrelu::cuda {

constexpr int kPlanarThreads = 128;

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
constexpr bool kGoesByPosition = P::kReadsAttention || P::kSumsPositions;

template <class P>
constexpr bool kManyPieces = P::kParameters + P::kSums > 13;

// Packs of each tensor that a thread loads before it uses the first.
template <class P>
constexpr int kPlanarUnroll = P::kReadsGrad && (!kGoesByPosition<P> || kManyPieces<P>) ? 1 : 2;

// The blocks that must fit on a multiprocessor, which caps the registers at 64, 128 or not at all.
// Left to choose for itself, the compiler spills to reach the next step of occupancy.
template <class P, class T>
constexpr int kPlanarResidents =
    sizeof(T) == 8 || kManyPieces<P> || (P::kSumsPositions && P::kReadsGrad)
        ? 1
        : (kGoesByPosition<P> || P::kLongFormula ? 4 : 8);

template <class P, class T>
static __global__ void __launch_bounds__(kPlanarThreads, (kPlanarResidents<P, T>))
    planar_kernel(const Sweep s, const PlanarPlan plan) {
  using W = Wide<T>;
  constexpr int kPack = kPackBytes / sizeof(T), kUnroll = kPlanarUnroll<P>;
  const int64_t n = blockIdx.y, channels = s.shape.channels, positions = s.shape.positions;
  const int lanes = 1 << plan.lane_bits, lane = threadIdx.x & (lanes - 1), stride = lanes * kPack;
  const unsigned item =
      blockIdx.x * (kPlanarThreads >> plan.lane_bits) + (threadIdx.x >> plan.lane_bits);
  const unsigned team = item / plan.segments, segment = item - team * plan.segments;

  int64_t c = team;
  if constexpr (kGoesByPosition<P>) {
    const unsigned phase = team & (plan.period - 1);
    c = int64_t(team - phase) * plan.rows + phase;
  }
  // The segment starts at position `origin`, which is negative if its first pack precedes the row.
  const int64_t origin =
      int64_t(segment) * plan.length - ((n * channels + c) * positions & (kPack - 1));
  const int begin = origin < 0 ? int(-origin) : 0;
  const int64_t left = team < plan.teams_per_segment ? positions - origin : 0;
  const int end = left < plan.length ? int(left) : plan.length;

  W attention[kUnroll][kPack] = {}, score_grad[kUnroll][kPack] = {};
  W position_sums[kUnroll][kPack] = {};
  const auto for_each_position = [&](auto visit) {
    DYRELU_UNROLL
    for (int u = 0; u < kUnroll; ++u) {
      DYRELU_UNROLL
      for (int i = 0; i < kPack; ++i) {
        const int at = u * stride + lane * kPack + i;
        if (begin <= at && at < end) visit(u, i, origin + at);
      }
    }
  };
  if constexpr (P::kReadsAttention) {
    for_each_position([&](int u, int i, int64_t position) {
      attention[u][i] = limit_attention(s, s.attention.as<W>()[n * positions + position]);
      if constexpr (P::kReadsScoreGrad)
        score_grad[u][i] = s.score_grad.as<W>()[n * positions + position];
    });
  }

  // A team without a row runs on, since the shuffles need the whole warp.
  DYRELU_NO_UNROLL
  for (int row = 0; row < (kGoesByPosition<P> ? plan.rows : 1); ++row, c += plan.period) {
    W sums[room_for(P::kSums)] = {};
    if (c < channels) {
      W p[room_for(P::kParameters)];
      P::load(s, n, c, p);
      const int64_t start = (n * channels + c) * positions + origin;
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
        DYRELU_UNROLL
        for (int u = 0; u < kUnroll; ++u) {
          W out[kPack];
          DYRELU_UNROLL
          for (int i = 0; i < kPack; ++i) {
            Inputs<W> in{packs.x[u].wide(i), packs.grad[u].wide(i), attention[u][i],
                         score_grad[u][i]};
            const bool foreign = P::kSums > 0 && !(packs.masks[u] >> i & 1);
            in.x = foreign ? P::neutral_x(p) : in.x;
            in.grad = foreign ? 0 : in.grad;
            const Results<W> results = P::apply(in, p, sums);
            out[i] = results.out;
            position_sums[u][i] += results.position_term;
          }
          packs.store(s, u, start + first + u * stride, out, plan.aligned);
        }
      }
      P::finish(p, sums);
    }
    if (P::kSums > 0 && s.sums) {
      sum_over_lanes<room_for(P::kSums)>(sums, lanes);
      if (lane == 0 && c < channels) {
        W* out = s.sums.as<W>() + ((n * plan.segments + segment) * channels + c) * P::kSums;
        DYRELU_UNROLL
        for (int j = 0; j < P::kSums; ++j) out[j] = sums[j];
      }
    }
  }

  if constexpr (P::kSumsPositions) {
    W* out = s.position_sums.as<W>() + (n * plan.teams_per_segment + team) * positions;
    for_each_position([&](int u, int i, int64_t position) { out[position] = position_sums[u][i]; });
  }
}

template <class P, class T>
PlanarPlan plan_planar(const Sweep& s) {
  constexpr int64_t kPack = kPackBytes / sizeof(T), kUnroll = kPlanarUnroll<P>;
  const auto [samples, channels, positions, channels_last] = s.shape;
  PlanarPlan plan{};
  plan.aligned = starts_on_packs(s);
  // Rows start at multiples of `granule` within a pack.
  const int64_t granule = samples * channels == 1 ? kPack : std::gcd(positions, kPack);
  const int64_t packs = ceil_div(positions + kPack - granule, kPack);
  int64_t lanes, steps = 1;
  if constexpr (kGoesByPosition<P>) {
    lanes = round_up_to_power_of_2(ceil_div(packs, kUnroll), kWarp);
    plan.period = int(kPack / granule);
    const int64_t spare = samples * channels * packs / kUnroll / threads_to_fill_device();
    const int64_t per_phase = ceil_div(channels, plan.period);
    plan.rows = int(even_run(per_phase, std::clamp<int64_t>(spare, 8, 32)));
    plan.teams_per_segment = grid_extent(plan.period * ceil_div(per_phase, plan.rows));
  } else {
    // Two packs or more for each lane repay its parameters and shuffles.
    lanes = round_up_to_power_of_2(ceil_div(packs, 2), kWarp);
    const int64_t row_steps = ceil_div(packs, lanes * kUnroll);
    steps = s.sums ? run_of_sum(row_steps, samples * channels * lanes, 4 / kUnroll)
                   : even_run(row_steps, 4 / kUnroll);
    plan.period = plan.rows = 1;
    plan.teams_per_segment = grid_extent(channels);
  }
  while (1 << plan.lane_bits < lanes) ++plan.lane_bits;
  plan.length = int(steps * lanes * kUnroll * kPack);
  plan.segments = grid_extent(ceil_div(packs * kPack, plan.length));
  return plan;
}

template <class P, class T>
Unsummed launch_planar(const Sweep& s, Workspace& workspace) {
  const PlanarPlan plan = plan_planar<P, T>(s);
  const unsigned teams = grid_extent(int64_t(plan.teams_per_segment) * plan.segments);
  const unsigned blocks = grid_extent(ceil_div(teams, kPlanarThreads >> plan.lane_bits));
  return launch_sweep(planar_kernel<P, T>, blocks, kPlanarThreads, s, plan, P::kSums,
                      {plan.segments, plan.teams_per_segment}, workspace);
}

}  // namespace dyrelu::cuda
