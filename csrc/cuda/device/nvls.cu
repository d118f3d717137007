// This file is built for sm_90 and later only.
#include "cuda/device/switch_rounds.h"

pc::gpu::SwitchKernel pc::gpu::nvls_kernel(KernelFamily family) {
  if (family == KernelFamily::kCopying) return switch_kernel<NoReducer>;
  return kernel_of_sum(family,
                       [](auto sum) -> SwitchKernel { return switch_kernel<decltype(sum)>; });
}
