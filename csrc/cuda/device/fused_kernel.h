// The kernel of a compressed or fused call. Such a call offers no zero copy.
#pragma once

#include "cuda/device/slot_kernel.h"
#include "cuda/fused_args.h"

namespace pc::gpu {

template <class Choice>
using AllReduces = ChosenProgram<Choice, Pattern::kAllReduce>;

struct NoEpilogue {
  PC_DEVICE static void run(const KernelArgs&) {}
};

// `Epilogue::run(args)` follows in the workers, if the block's share has succeeded.
template <class Args, class KernelProgram, class Mover, class Epilogue = NoEpilogue>
PC_KERNEL(kMaxThreads)
void fused_slot_kernel(PC_KERNEL_PARAMETER Args args) {
  const BlockDevice<Mover> block(args, block_shared<Links<kMaxGpuRanks>>());
  if (run_in_slots<KernelProgram, /*kMayOffer=*/false>(block, args.parts)) Epilogue::run(args);
}

}  // namespace pc::gpu
