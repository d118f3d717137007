// Stands in for the shipped kernels in a driver that is built for one seeded fault. It has some
// sums of float32, under the one protocol that PC_ONLY names.

#include "cuda/device/all_pairs_mover.h"
#include "cuda/device/bulk_mover.h"
#include "cuda/device/packet_channel.h"
#include "cuda/device/slot_kernel.h"
#include "cuda/device/switch_rounds.h"

namespace pc::gpu {
namespace {

enum class Only { slots, direct, bulk, packets, nvls, none };

template <Only kOnly>
Kernel kernel_if() {
  if constexpr (kOnly != Only::PC_ONLY) {
    return nullptr;
  } else if constexpr (kOnly == Only::slots) {
    return slot_kernel<Reductions<EveryChoice>, BlockMover<Float32Sum>>;
  } else if constexpr (kOnly == Only::direct) {
    return slot_kernel<Program<TwoShot, Pattern::kAllReduce>, AllPairsMover<Float32Sum>>;
  } else if constexpr (kOnly == Only::bulk) {
    return slot_kernel<Program<TwoShot, Pattern::kAllReduce>, BulkMover>;
  } else if constexpr (kOnly == Only::packets) {
    return kernel_of_packets<AnyProgram<Pattern::kAllReduce, Pattern::kReduce>, Float32Sum>;
  }
}

template <Only kOnly>
SwitchKernel switch_kernel_if() {
  if constexpr (kOnly == Only::PC_ONLY) {
    return switch_kernel<Float32Sum>;
  } else {
    return nullptr;
  }
}

}  // namespace

Kernel common_sums_kernel() {
  return Only::PC_ONLY == Only::direct ? kernel_if<Only::direct>() : kernel_if<Only::slots>();
}
Kernel other_sums_kernel() { return kernel_if<Only::slots>(); }
Kernel any_reducer_kernel() { return nullptr; }
Kernel copying_kernel(Pattern) { return nullptr; }
Kernel bulk_kernel() { return kernel_if<Only::bulk>(); }
Kernel packet_kernel(KernelFamily, bool) { return kernel_if<Only::packets>(); }
SwitchKernel nvls_kernel(KernelFamily) { return switch_kernel_if<Only::nvls>(); }

}  // namespace pc::gpu
