// The kernels of small calls. Each holds one algorithm of one collective, for one dtype.
#pragma once

#include "cuda/device/kernel_reducers.h"
#include "cuda/device/word_channel.h"

namespace pc::gpu {

template <Collective kCollective>
constexpr Pattern kPatternOf = info(kCollective).pattern;

template <class Algorithm, int kRanks>
constexpr int kWordRegisters = kRanks != kAnyRanks && std::is_same_v<Algorithm, OneShot> ? 48 : 64;

// If there is an `Epilogue`, its run(args, failed) follows the block's share, in all threads. The
// call has failed if that is true in any of them.
template <Collective kCollective, class Algorithm, int kRanks, class Sum, class Args,
          class Epilogue = void>
PC_SMALL_KERNEL((std::is_void_v<Epilogue> ? kWordRegisters<Algorithm, kRanks> : 80))
void word_kernel(PC_KERNEL_PARAMETER Args args) {
  constexpr int kSteps = std::is_same_v<Algorithm, TwoShot> ? 2 : 1;
  [[maybe_unused]] bool failed = false;
  if (thread_index() >= workers()) {
    Supervisor<kRanks, kSteps>(WordDevice<kRanks>(args), args).run();
  } else {
    WordChannel<kCollective, kRanks, Sum, Args> channel(args);
    Program<Algorithm, kPatternOf<kCollective>>::run(channel, {channel.share(), args.share_bytes});
    failed = channel.has_failed();
  }
  if constexpr (!std::is_void_v<Epilogue>) Epilogue::run(args, failed);
}

// The kernel for the form's rank count. Two ranks have no kernel of their own for two shots.
template <Collective kCollective, class Algorithm, class Sum, class Args, class Epilogue = void>
auto word_kernel_for(int ranks) -> void (*)(Args) {
  if (ranks == 8) return word_kernel<kCollective, Algorithm, 8, Sum, Args, Epilogue>;
  if (ranks == 4) return word_kernel<kCollective, Algorithm, 4, Sum, Args, Epilogue>;
  if constexpr (std::is_same_v<Algorithm, OneShot>) {
    if (ranks == 2) return word_kernel<kCollective, Algorithm, 2, Sum, Args, Epilogue>;
  }
  return word_kernel<kCollective, Algorithm, kAnyRanks, Sum, Args, Epilogue>;
}

}  // namespace pc::gpu
