// The kernels of small calls. Each holds one algorithm of one collective, for one dtype.
#pragma once

#include "cuda/device/kernel_reducers.h"
#include "cuda/device/word_channel.h"

namespace pc::gpu {

template <Collective kCollective>
constexpr Pattern kPatternOf = info(kCollective).pattern;

template <Collective kCollective, class Algorithm, int kRanks, class Sum, class Args>
PC_SMALL_KERNEL((kRanks != kAnyRanks && std::is_same_v<Algorithm, OneShot> ? 48 : 64))
void word_kernel(PC_KERNEL_PARAMETER Args args) {
  constexpr int kSteps = std::is_same_v<Algorithm, TwoShot> ? 2 : 1;
  if (thread_index() >= workers()) {
    return Supervisor<kRanks, kSteps>(WordDevice<kRanks>(args), args).run();
  }
  WordChannel<kCollective, kRanks, Sum, Args> channel(args);
  Program<Algorithm, kPatternOf<kCollective>>::run(channel, {channel.share(), args.share_bytes});
}

// The kernel for the form's rank count. Two ranks have no kernel of their own for two shots.
template <Collective kCollective, class Algorithm, class Sum, class Args>
auto word_kernel_for(int ranks) -> void (*)(Args) {
  if (ranks == 8) return word_kernel<kCollective, Algorithm, 8, Sum, Args>;
  if (ranks == 4) return word_kernel<kCollective, Algorithm, 4, Sum, Args>;
  if constexpr (std::is_same_v<Algorithm, OneShot>) {
    if (ranks == 2) return word_kernel<kCollective, Algorithm, 2, Sum, Args>;
  }
  return word_kernel<kCollective, Algorithm, kAnyRanks, Sum, Args>;
}

}  // namespace pc::gpu
