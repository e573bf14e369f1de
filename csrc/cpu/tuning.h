// Every tuned number of the CPU back end. `python -m benchmarks.tune` tries other values.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/simd.h"

namespace dyrelu::cpu {

// The most multiply-adds for which a matrix product runs on our kernel rather than ATen's.
constexpr int64_t kMaxOwnProduct = 1 << 26;

// The hardware's own prefetching stops at each page, and leaves a core short of memory's bandwidth.
constexpr int64_t kPrefetchBytes = 6144;

// How much of its samples a thread takes through all of an op's passes at once, to find them in L2.
constexpr int64_t kBlockBytes = 1 << 20;

// A sweep that moves more than this for each thread writes past the caches, where its output would
// not stay for the next layer. It is more than a thread's share on most processors.
constexpr int64_t kCacheBytesPerThread = 12 << 20;

// Less work than this does not repay waking a thread.
constexpr int64_t kElementsPerThread = 8192;
constexpr int64_t kReductionTermsPerThread = 4096;
constexpr int64_t kSoftmaxTermsPerThread = 8192;
constexpr int64_t kProductStepsPerThread = 1024;
constexpr int64_t kEpilogueSteps = 16;  // what a product tile's epilogue counts for

// The largest tiles. They bound the loops' buffers, and how many terms a lane adds in a row.
constexpr int kMaxPlanarPositions = std::min(4096, 512 * kLanes<float>);
constexpr int kMaxInterleavedChannels = 1024;
constexpr int kMaxInterleavedPositions = 256;
// A planar tile that sums over channels writes its own part of those sums, so it takes many rows.
constexpr int64_t kMinSummedRows = 64, kMaxSummedRows = 256;

// The channels-last loop keeps one vector's parameters and sums in registers while it walks down a
// strip of positions. A strip of more than a page strays too far from memory's order. Half types,
// which are less bound by memory, take two pages.
constexpr int64_t kStripBytes = 4096;
constexpr int kMinStripPositions = 2, kMaxStripPositions = 32;

// The planar rows whose moments are taken together.
constexpr int kRowsPerShuffle = 4;
// A planar row of up to this many vectors takes its pivot from its first quarter.
constexpr int kShortRowVectors = 32;

// The channels-last positions whose moments are taken about one pivot. An outlier as the first
// pivot multiplies the rounding error by up to this much.
constexpr int kPositionsPerPivot = 8;

}  // namespace dyrelu::cpu
