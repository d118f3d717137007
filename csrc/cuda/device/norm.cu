#include "cuda/device/all_pairs_mover.h"
#include "cuda/device/fused_kernel.h"
#include "cuda/device/norm_epilogue.h"

pc::gpu::NormKernel pc::gpu::norm_kernel() {
  return fused_slot_kernel<NormArgs, AllReduces<CommonSums>, AllPairsMover<AnySum>,
                           NormEpilogue<AnySum>>;
}
