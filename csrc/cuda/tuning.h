// Every tuned number of the CUDA back end. `python -m benchmarks.tune` tries other values.
#pragma once

#include <cstdint>

namespace dyrelu::cuda {

// The most multiply-adds for which a matrix product runs on our kernel rather than cuBLAS.
constexpr int64_t kMaxOwnProduct = 1 << 24;

// A sum is split until the grid has this many threads for each multiprocessor: two full loads.
constexpr int64_t kFillThreadsPerMultiprocessor = 4096;
// Splitting costs a launch, so a sum stays whole up to this many times its shortest part.
constexpr int64_t kMaxUnsplitParts = 4;
// How many steps a thread adds in a row, at most. This bounds the rounding error.
constexpr int64_t kMaxSumSteps = 256;

constexpr int kPlanarThreads = 128;
// Packs that each thread takes: all of them in a sweep without sums, else at least this many.
constexpr int64_t kPlanarPacksPerThread = 4;
// A row gets fewer lanes until each has this many packs, to repay its parameters and shuffles.
constexpr int64_t kPlanarMinPacksPerLane = 2;
// With attention, the rows that share what a team has loaded for its positions.
constexpr int64_t kPlanarMinSharedRows = 8, kPlanarMaxSharedRows = 32;
// A pass with more parameters and sums than this gets all the registers that it asks for.
constexpr int kPlanarMaxCappedNumbers = 13;

constexpr int kChannelsLastThreads = 128;
// Positions that each thread takes at least, to repay its parameters and the block's reduction.
// A sweep without sums takes twice as many once it fills the device kChannelsLastManyWaves times.
constexpr int64_t kChannelsLastMinSteps = 8;
constexpr int64_t kChannelsLastManyWaves = 8;
// Registers for parameters and sums: above the first a thread takes fewer channels, and up to the
// second it is held to 128 registers in all.
constexpr int kChannelsLastMaxRegisters = 112, kChannelsLastMaxCappedRegisters = 48;

constexpr int kReductionThreads = 256;
constexpr int64_t kReductionTermsPerThread = 8;

constexpr int kProductThreads = 256;
// What a thread loads from each factor before the block multiplies.
constexpr int kProductBytesPerThread = 64;
// Rows and columns of the output that a block computes. A deep product takes the smaller tiles if
// the larger ones would occupy fewer than one multiprocessor in kDeepProductIdleFactor.
constexpr int kProductTile = 32, kDeepProductTile = 8;
constexpr int64_t kDeepProductIdleFactor = 4;

constexpr int kPooledThreads = 1024;
// fc1 adds up a split pool itself, up to this many numbers for each sample. One multiprocessor adds
// them all, so with more a launch of their own should be cheaper.
constexpr int64_t kMaxPooledNumbers = 1 << 16;

// The threads for one sample's softmax, up to kShortSoftmax positions and beyond.
constexpr int kShortSoftmaxThreads = 128, kLongSoftmaxThreads = 1024;
constexpr int64_t kShortSoftmax = 1024;

}  // namespace dyrelu::cuda
