// Runs a kernel on the CPU. Each GPU thread is a fiber, and a seed decides how they interleave.
#pragma once

#include <string>
#include <vector>

#include "simulation.h"

namespace pc::emulator {

// Runs one grid on the calling OS thread, and returns when all its threads have. Its peers are
// other OS threads or processes, any number of which may be in here at once. The kernel's clock is
// the real one, and the OS thread naps while the kernel only polls.
//
// The result is empty, or says which rule of the GPU the kernel broke, such as by a misaligned
// access. The grid was then stopped where it stood.
[[nodiscard]] std::string run_grid(gpu::Kernel kernel, int blocks, int threads,
                                   const gpu::KernelArgs& args, uint64_t seed,
                                   const Start& start = {});

// Makes `base + n` a multicast address for `member + n` of each member, in all grids of this
// process. Any other access to it breaks a rule, so `base` needs no memory. Kernels may run
// meanwhile.
void register_multicast(std::byte* base, int64_t bytes, std::vector<std::byte*> members);
void unregister_multicast(std::byte* base);

}  // namespace pc::emulator
