// A launch that is worked out and not made, for benchmarks/kernel_cost.py.
#pragma once

#include <string>
#include <vector>

#include "cuda/kernel_args.h"

namespace pc::gpu {

// What set-up would have mapped. The host follows none of these addresses.
struct MadeUpGroup {
  static constexpr double kTimeoutS = 600;

  Control* control = nullptr;
  std::vector<std::byte*> workspaces;  // or for messages, the arenas
  std::vector<std::byte*> heaps;       // empty if the group has none
  int64_t heap_bytes = 0;
  MulticastView multicast;
};

struct Rehearsal {
  Layout layout;
  Plan plan;
  const void* kernel = nullptr;
  int blocks = 0;
  int threads = 0;
  std::string parameters = {};

  template <class Args>
  void note(void (*launched)(Args), int its_blocks, int its_threads, const Args& args) {
    kernel = reinterpret_cast<const void*>(launched);
    blocks = its_blocks;
    threads = its_threads;
    parameters.assign(reinterpret_cast<const char*>(&args), sizeof(args));
  }
};

}  // namespace pc::gpu
