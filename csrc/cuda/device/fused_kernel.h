// The kernel of a compressed or fused call. Such a call offers no zero copy.
#pragma once

#include "cuda/device/packet_channel.h"
#include "cuda/device/slot_kernel.h"
#include "cuda/fused_args.h"

namespace pc::gpu {

template <class Choice>
using AllReduces = ChosenProgram<Choice, Pattern::kAllReduce>;

struct NoEpilogue {
  PC_DEVICE static void run(const KernelArgs&, bool) {}
};

// `Epilogue::run(args, failed)` follows the block's share, in all of its threads.
template <class Args, class KernelProgram, class Mover, class Epilogue = NoEpilogue>
PC_KERNEL(kMaxThreads)
void fused_slot_kernel(PC_KERNEL_PARAMETER Args args) {
  const BlockDevice<Mover> block(args, block_shared<Links<kMaxGpuRanks>>());
  if (run_in_slots<KernelProgram, /*kMayOffer=*/false>(block, args.parts))
    Epilogue::run(args, false);
}

template <class Args, class KernelProgram, class Reducer, class Epilogue>
PC_KERNEL(kMaxThreads)
void fused_kernel_of_packets(PC_KERNEL_PARAMETER Args args) {
  auto& links = block_shared<Links<kMaxGpuRanks>>();
  const PacketDevice<Reducer> device(args, links);
  Handshake<PacketDevice<Reducer>> call(device, args.group, args.job, args.parts, links);
  if (!call.begin()) return;
  PacketChannel<Reducer> channel(call);
  KernelProgram::run(channel, args.job.chunks_of(block_index()));
  call.end();
  Epilogue::run(args, call.failed);
}

}  // namespace pc::gpu
