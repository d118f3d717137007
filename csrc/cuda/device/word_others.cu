#include "cuda/device/word_kernel.h"

namespace pc::gpu {

WordKernel word_broadcast_kernel() {
  return word_kernel<Collective::kBroadcast, OneShot, kAnyRanks, NoReducer, WordArgs>;
}

WordPartsKernel word_parts_kernel(WordForm form, KernelFamily family) {
  if (form.collective == Collective::kScatter) {
    return word_kernel<Collective::kScatter, OneShot, kAnyRanks, NoReducer, WordPartsArgs>;
  }
  if (form.collective == Collective::kAllGather) {
    return word_kernel_for<Collective::kAllGather, OneShot, NoReducer, WordPartsArgs>(form.ranks);
  }
  return kernel_of_sum(family, [&](auto sum) -> WordPartsKernel {
    return word_kernel_for<Collective::kReduceScatter, OneShot, decltype(sum), WordPartsArgs>(
        form.ranks);
  });
}

}  // namespace pc::gpu
