#include "cuda/device/word_kernel.h"

pc::gpu::WordKernel pc::gpu::word_all_reduce_kernel(WordForm form, KernelFamily family) {
  if (family == KernelFamily::kAnyReducer) family = KernelFamily::kFloat32Sum;
  return kernel_of_sum(family, [&](auto sum) -> WordKernel {
    using Sum = decltype(sum);
    if (form.has_two_shots)
      return word_kernel_for<Collective::kAllReduce, TwoShot, Sum, WordArgs>(form.ranks);
    return word_kernel_for<Collective::kAllReduce, OneShot, Sum, WordArgs>(form.ranks);
  });
}
