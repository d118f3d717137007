// Holds a stream behind a failed call whose own kernels cannot: NCCL's.
#include "channels/hold.h"
#include "cuda/device/block_device.h"

namespace pc::gpu {
namespace {

// Of its arguments it reads only the control block and the ticket.
PC_KERNEL(kMaxThreads)
void stream_gate(PC_KERNEL_PARAMETER KernelArgs args) {
  await_earlier_kernels();
  Control& control = *args.group.control;
  if ((load_relaxed(&control.fault.kind) | load_relaxed(&control.abort)) == 0) return;
  hold_stream<BlockSync>(control.hold, args.job.ticket);
}

}  // namespace

Kernel gate_kernel() { return stream_gate; }

}  // namespace pc::gpu
