#include "cuda/device/all_pairs_mover.h"
#include "cuda/device/slot_kernel.h"

pc::gpu::Kernel pc::gpu::copying_kernel() { return slot_kernel<Copies, AllPairsMover<NoReducer>>; }
