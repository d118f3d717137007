// The slot protocol for a two-shot all-reduce on the CPU: a rank writes its result over the chunks
// that it was sent, and their senders fetch it from there. The core that last read a cache line is
// then the next to write it, which saves half the traffic between cores.
//
// A slot's credit thus also says that the result is ready. The counts go as in a SlotChannel, so
// calls of both kinds can follow each other.
#pragma once

#include "cpu/slot_channel.h"

namespace pc::cpu {

class RoundTripChannel : public Steps<RoundTripChannel, ThreadDevice> {
 public:
  explicit RoundTripChannel(Handshake<ThreadDevice>& call) : Steps(call) {
    for (int peer = 0; peer < size(); ++peer) fetched_[peer] = slots_.counts(peer, kOutbound).steps;
  }

  // The algorithm fetches a chunk two rounds after sending it, so before its slot is used again.
  template <class Move>
  void step(RankSet from, RankSet to, Move move) {
    const bool sends = only_sends(from, to);
    const bool fetches = !from.has(rank());
    if (!sends) call_.check_headers();
    const RankSet peers = (sends ? to : from).without(rank());
    for (RankSet left = peers; !left.empty() && !call_.failed;) {
      const int peer = left.pop_lowest();
      std::byte* slot = sends     ? slots_.await_free(peer)
                        : fetches ? result_slot(peer)
                                  : slots_.await_full(peer);
      call_.links.slots[peer * kEnds + kInbound] = slot;
      call_.links.slots[peer * kEnds + kOutbound] = slot;
    }
    if (call_.failed) return;
    move(call_.device);
    for (RankSet left = peers; !left.empty() && !fetches;) {
      slots_.signal(left.pop_lowest(), sends ? kOutbound : kInbound);
    }
  }

 private:
  std::byte* result_slot(int peer) {
    const uint64_t step = fetched_[peer]++;
    slots_.await(peer, kOutbound, step + 1);
    return slots_.slot(peer, rank(), step);
  }

  Slots slots_{call_};
  uint64_t fetched_[kMaxRanks];
};

}  // namespace pc::cpu
