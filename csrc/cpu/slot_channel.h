// The slot protocol of core/workspace.h, as a CPU thread runs it.
#pragma once

#include "channels/steps.h"
#include "cpu/thread_device.h"

namespace pc::cpu {

// The slots and counts of a rank's links. A wait that fails marks the call as failed.
class Slots {
 public:
  explicit Slots(Handshake<ThreadDevice>& call) : call_(call) {}

  EndCounts& counts(int peer, End end) const {
    return call_.group.layout.counts(call_.group.own(), 0)[peer * kEnds + end];
  }

  std::byte* slot(int owner, int writer, uint64_t step) const {
    return call_.group.layout.slot(call_.group.workspaces[owner], owner, 0, writer, step);
  }

  std::byte* await_free(int peer) {
    const uint64_t step = counts(peer, kOutbound).steps;
    if (step >= kSlotsPerLink) await(peer, kOutbound, step + 1 - kSlotsPerLink);
    return slot(peer, call_.rank(), step);
  }

  std::byte* await_full(int peer) {
    const uint64_t step = counts(peer, kInbound).steps;
    await(peer, kInbound, step + 1);
    return slot(call_.rank(), peer, step);
  }

  void await(int peer, End end, uint64_t target) {
    uint64_t& seen = counts(peer, end).peer_steps;
    const uint64_t* flag = &call_.group.layout.flags(call_.group.own(), 0, peer).peer_steps[end];
    if (seen < target) call_.failed = !call_.guard.await_flag(peer, flag, target, seen);
  }

  // Tells the peer's opposite end that this rank is done with the slot.
  void signal(int peer, End end) {
    std::byte* workspace = call_.group.workspaces[peer];
    uint64_t* flag = &call_.group.layout.flags(workspace, 0, call_.rank()).peer_steps[1 - end];
    ThreadDevice::store_release(flag, ++counts(peer, end).steps);
    wake(workspace);
  }

 private:
  Handshake<ThreadDevice>& call_;
};

class SlotChannel : public Steps<SlotChannel, ThreadDevice> {
 public:
  using Steps::Steps;

  template <class Move>
  void step(RankSet from, RankSet to, Move move) {
    // No wait depends on a peer's part in this call until all ranks are known to make the same one.
    if (!only_sends(from, to) || ++first_sends_ > kSlotsPerLink) call_.check_headers();
    const RankSet peers = (from | to).without(rank());
    for (RankSet left = peers; !left.empty() && !call_.failed;) {
      const int peer = left.pop_lowest();
      std::byte** ends = &call_.links.slots[peer * kEnds];
      if (from.has(peer)) ends[kInbound] = slots_.await_full(peer);
      if (to.has(peer) && !call_.failed) ends[kOutbound] = slots_.await_free(peer);
    }
    if (call_.failed) return;
    move(call_.device);
    for (RankSet left = peers; !left.empty();) {
      const int peer = left.pop_lowest();
      if (from.has(peer)) slots_.signal(peer, kInbound);
      if (to.has(peer)) slots_.signal(peer, kOutbound);
    }
  }

 private:
  Slots slots_{call_};
  int64_t first_sends_ = 0;
};

}  // namespace pc::cpu
