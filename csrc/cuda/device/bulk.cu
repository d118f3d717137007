// Before sm_90 this kernel copies as the others do.
#include "cuda/device/bulk_mover.h"
#include "cuda/device/slot_kernel.h"

pc::gpu::Kernel pc::gpu::bulk_kernel() {
  using Programs = ChosenProgram<BulkPrograms, Pattern::kAllReduce, Pattern::kBroadcast,
                                 Pattern::kReduceScatter, Pattern::kExchange>;
  return slot_kernel<Programs, BulkMover>;
}
