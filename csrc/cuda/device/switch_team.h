// Some warps of a block that work on their own, with two barriers that no other warp uses.
#pragma once

#include "channels/links.h"
#include "cuda/device/intrinsics.h"

namespace pc::gpu {

// The last warp of a team only signals, so that the others, its *workers*, need not wait out the
// fences. A team of one warp does both.
template <int kWorkerBarrier, int kTeamBarrier>
class SwitchTeam {
 public:
  PC_DEVICE SwitchTeam(int first_thread, int threads)
      : index_(thread_index() - first_thread),
        threads_(threads),
        workers_(larger(threads - kWarpThreads, int{kWarpThreads})) {}

  PC_DEVICE int index() const { return index_; }
  PC_DEVICE int workers() const { return workers_; }
  PC_DEVICE bool is_worker() const { return index_ < workers_; }

  // One lane for each rank, so that all ranks are polled together and signalled behind one fence.
  PC_DEVICE TurnAmong<kWarpThreads> waiters() const {
    return {index_ < kWarpThreads ? index_ : Turns::kNone};
  }
  PC_DEVICE TurnAmong<kWarpThreads> signallers() const {
    const int lane = index_ - (threads_ - kWarpThreads);
    return {lane >= 0 ? lane : Turns::kNone};
  }

  // Barriers, which return whether any of their threads passed true.
  PC_DEVICE bool any_worker(bool flag) const { return barrier_any<kWorkerBarrier>(workers_, flag); }
  PC_DEVICE bool any(bool flag) const { return barrier_any<kTeamBarrier>(threads_, flag); }

 private:
  int index_;
  int threads_;
  int workers_;
};

}  // namespace pc::gpu
