#include "cuda/device/packet_channel.h"
#include "cuda/device/programs.h"

pc::gpu::Kernel pc::gpu::packet_kernel(KernelFamily family, bool is_common) {
  if (family == KernelFamily::kCopying) return kernel_of_packets<Copies, NoReducer>;
  if (family == KernelFamily::kAnyReducer) return nullptr;
  if (is_common) return kernel_of_packets<Reductions<CommonSums>, AnySum>;
  return kernel_of_packets<Reductions<OtherSums>, AnySum, /*kChecksFirst=*/true>;
}
