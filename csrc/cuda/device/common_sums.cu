#include "cuda/device/all_pairs_mover.h"
#include "cuda/device/slot_kernel.h"

pc::gpu::Kernel pc::gpu::common_sums_kernel() {
  return slot_kernel<Reductions<CommonSums>, AllPairsMover<AnySum>>;
}
