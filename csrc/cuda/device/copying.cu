#include "cuda/device/all_pairs_mover.h"
#include "cuda/device/slot_kernel.h"

// Even the smallest all_to_all comes here, so an exchange does not share its kernel.
pc::gpu::Kernel pc::gpu::copying_kernel(Pattern pattern) {
  using Mover = AllPairsMover<NoReducer>;
  if (pattern == Pattern::kExchange)
    return slot_kernel<Program<OneShot, Pattern::kExchange>, Mover>;
  return slot_kernel<AnyProgram<Pattern::kBroadcast>, Mover>;
}
