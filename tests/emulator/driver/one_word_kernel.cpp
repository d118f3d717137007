// As one_kernel.cpp, for small calls: all-reduce of float32 on any number of ranks.

#include "cuda/device/word_kernel.h"

pc::gpu::WordKernel pc::gpu::word_all_reduce_kernel(WordForm form, KernelFamily) {
  constexpr Collective kAllReduce = Collective::kAllReduce;
  if (form.has_two_shots) return word_kernel<kAllReduce, TwoShot, kAnyRanks, Float32Sum, WordArgs>;
  return word_kernel<kAllReduce, OneShot, kAnyRanks, Float32Sum, WordArgs>;
}
