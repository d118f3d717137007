// Runs all ranks' grids under one scheduler, with a virtual clock. A seed fixes the whole run.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cuda/kernel_args.h"

namespace pc::emulator {

// Memory that kernels may reach. Only the owner's kernels may poll it or, unless it lies in
// a heap, load packs from it. PCIe has no atomics, so none may be made on the host.
struct Region {
  const std::byte* begin;
  int64_t bytes;
  int owner;
  bool is_in_heap = false;
  bool is_on_host = false;
};

// A *host* is a fiber that stands for a CPU thread and its stream. Reports call host N "rank N".
struct Simulation {
  uint64_t seed = 0;
  std::vector<std::function<void()>> hosts;
  std::vector<Region> regions;
  std::function<std::string(const void*)> name_of;  // an address, for reports
};

struct Stored {
  uint64_t words = 0;  // flags and packets
  uint64_t bulk_bytes = 0;
  uint64_t multicasts = 0;  // accesses through the switch
};

// How a grid follows the kernel before it.
struct Start {
  // It then breaks a rule if a thread touches memory or ends before await_earlier_kernels().
  bool is_dependent = true;
  // If that kernel may still be running: blocks until it has ended. False stops the grid.
  std::function<bool()> await_earlier;
};

// Returns when every host has. The result is empty, or reports a deadlock or a broken rule.
[[nodiscard]] std::string simulate(const Simulation& simulation);

// The rest is for hosts to call.

// Returns when the grid has finished.
void launch(gpu::Kernel kernel, int blocks, int threads, const gpu::KernelArgs& args,
            const Start& start = {});
void sleep_ns(uint64_t ns);
// By this host's kernels so far.
Stored stored();
// Returns at the moment that another host's kernels have stored `count` flags.
void await_stores(int host, uint64_t count);
// Holds up another host and its grid for so long.
void pause(int host, uint64_t ns);
// Stops another host and its grid for good, as the death of its process would.
void halt(int host);

}  // namespace pc::emulator
