// Runs a kernel one block at a time, each CUDA thread a fiber. A warp runs as far as it can before
// the next starts, so a missing barrier shows in one of the two orders.
#include <link.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#include "emulator.h"
#include "fiber.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator {

bool reversed = false;
std::function<void(Launch)> on_launch;

namespace {

constexpr int kWarp = 32, kMaxThreads = 1024;

enum class State { kReady, kAtShuffle, kAtBarrier, kDone };

struct Thread {
  Fiber fiber;
  uint3 index;
  State state;
  int line;  // where it waits
  unsigned mask;
  int distance;
  uint64_t offered, received;
};

Thread threads[kMaxThreads], *current;
const std::function<void()>* current_kernel;

[[noreturn]] void fail(const char* what, const Thread& thread) {
  std::fprintf(stderr, "emulator: %s (line %d, block %u, thread %d)\n", what, thread.line,
               blockIdx.x, int(&thread - threads));
  std::abort();
}

void wait(State state, int line) {
  current->state = state;
  current->line = line;
  current->fiber.yield();
}

int in_order(int i, int count) { return reversed ? count - 1 - i : i; }

// Completes the shuffle at which the lanes wait. The kernels only shuffle across whole warps.
void exchange(Thread* warp, int lanes) {
  for (int lane = 0; lane < lanes; ++lane) {
    Thread& thread = warp[lane];
    if (thread.state != State::kAtShuffle || thread.line != warp[0].line ||
        thread.distance != warp[0].distance) {
      fail("divergent shuffle", thread);
    }
    if (thread.mask != ~0u || lanes != kWarp) fail("shuffle without a whole warp", thread);
    if (thread.distance >= kWarp) fail("shuffle beyond the warp", thread);
    thread.received = warp[lane ^ thread.distance].offered;
  }
}

void run_warp(Thread* warp, int lanes) {
  for (;;) {
    for (int i = 0; i < lanes; ++i) {
      current = warp + in_order(i, lanes);
      threadIdx = current->index;
      current->fiber.resume([] { (*current_kernel)(), wait(State::kDone, 0); });
    }
    const auto shuffles = [](const Thread& thread) { return thread.state == State::kAtShuffle; };
    if (std::none_of(warp, warp + lanes, shuffles)) return;
    exchange(warp, lanes);
  }
}

// A library's thread-local block holds its kernels' shared memory and nothing else.
std::pair<void*, size_t> find_shared_memory(void* anchor) {
  std::pair<void*, size_t> found{anchor, 0};
  dl_iterate_phdr(
      [](dl_phdr_info* module, size_t, void* data) {
        auto& [address, bytes] = *static_cast<std::pair<void*, size_t>*>(data);
        for (int i = 0; i < module->dlpi_phnum; ++i) {
          const auto& header = module->dlpi_phdr[i];
          const uintptr_t offset = uintptr_t(address) - uintptr_t(module->dlpi_tls_data);
          if (header.p_type != PT_TLS || offset >= header.p_memsz) continue;
          address = module->dlpi_tls_data, bytes = header.p_memsz;
          return 1;
        }
        return 0;
      },
      &found);
  return found;
}

void run_block(int count) {
  for (const int warps = (count + kWarp - 1) / kWarp;;) {
    for (int i = 0; i < warps; ++i) {
      const int first = in_order(i, warps) * kWarp;
      run_warp(threads + first, std::min(kWarp, count - first));
    }
    for (int i = 1; i < count; ++i) {
      if (threads[i].state != threads[0].state || threads[i].line != threads[0].line) {
        fail("divergent __syncthreads", threads[threads[i].line ? i : 0]);
      }
    }
    if (threads[0].state == State::kDone) return;
  }
}

}  // namespace

void synchronise_block(int line) { wait(State::kAtBarrier, line); }

uint64_t shuffle_xor(unsigned mask, uint64_t value, int distance, int line) {
  current->mask = mask, current->offered = value, current->distance = distance;
  wait(State::kAtShuffle, line);
  return current->received;
}

void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel, void* anchor) {
  const int64_t count = int64_t(block.x) * block.y, blocks = int64_t(grid.x) * grid.y;
  if (count == 0 || count > kMaxThreads || blocks == 0 || grid.x > INT32_MAX || grid.y > 65535 ||
      grid.z != 1 || block.z != 1) {
    throw std::runtime_error("emulator: invalid launch configuration");
  }
  if (on_launch) on_launch({grid, block});
  gridDim = grid, blockDim = block, current_kernel = &kernel;
  for (unsigned i = 0; i < count; ++i) threads[i].index = {i % block.x, i / block.x, 0};
  const auto [shared, shared_bytes] = find_shared_memory(anchor);
  std::memset(shared, 0xff, shared_bytes);
  for (int64_t i = 0; i < blocks; ++i) {
    const int64_t index = reversed ? blocks - 1 - i : i;
    blockIdx = {unsigned(index % grid.x), unsigned(index / grid.x), 0};
    run_block(int(count));
  }
}

}  // namespace emulator
