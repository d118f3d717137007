#include "cuda/device/all_pairs_mover.h"
#include "cuda/device/fused_kernel.h"
#include "cuda/device/norm_rows.h"

pc::gpu::NormKernel pc::gpu::norm_kernel(KernelFamily family, Protocol protocol) {
  using Programs = AllReduces<CommonSums>;
  if (protocol != Protocol::kPacket) {
    return fused_slot_kernel<NormArgs, Programs, AllPairsMover<AnySum>,
                             NormEpilogue<AnySum, Protocol::kSlot>>;
  }
  // Latency is what counts here, so each dtype has a kernel of its own.
  return kernel_of_sum(family, [](auto sum) -> NormKernel {
    using Sum = decltype(sum);
    return fused_kernel_of_packets<NormArgs, Programs, Sum, NormEpilogue<Sum, Protocol::kPacket>>;
  });
}
