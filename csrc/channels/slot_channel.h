// The bulk protocol. A sender pushes a chunk into a slot of the receiver's workspace and raises its
// count there; the receiver uses the chunk and raises its own count, the *credit*, which frees the
// slot. Every rank polls only its own memory.
//
// On a GPU, a step that only receives *holds* its credits until the end of the block's next step,
// which may be in a later call. They then share that step's fence, and most calls end without one.
// No two steps in a row hold theirs, nor does the first of a call, so a link never lacks more than
// one credit. core/step.h says why it can spare that one.
#pragma once

#include "channels/steps.h"

namespace pc {

template <class Device>
class SlotChannel : public Steps<SlotChannel<Device>, Device> {
  using Base = Steps<SlotChannel, Device>;
  using Base::call_;

 public:
  using Base::job;
  using Base::rank;
  using Base::size;

  // Runs this block's share of a call whose headers have been sent.
  template <class Program>
  PC_DEVICE static void run(Handshake<Device>& call) {
    SlotChannel channel(call);
    channel.open_ends();
    Program::run(channel, call.job.chunks_of(call.device.block()));
    channel.save_counts();
  }

  template <class Move>
  PC_DEVICE void step(RankSet from, RankSet to, Move move) {
    step(from, to, [](int) {}, move);
  }

  // The steps below are those of Steps, unless the mover is one for all pairs. Each waiter then
  // works out one rank's addresses for it.
  PC_DEVICE void reduce(Span span, RankSet from, RankSet to, Stage stage) {
    if constexpr (Device::kMovesAllPairs) {
      if (span.empty()) return;
      const auto show_tensor = [&](int end) {
        if (end == rank() * kEnds) call_.links.set_piece(rank(), piece_at(span));
      };
      step(from, to, show_tensor, [&](auto& mover) { mover.reduce({span, from, to, stage}); });
    } else {
      Base::reduce(span, from, to, stage);
    }
  }

  PC_DEVICE void scatter(const Chunks& round) {
    if constexpr (Device::kMovesAllPairs) {
      copy_round<kOutbound>(round);
    } else {
      Base::scatter(round);
    }
  }

  PC_DEVICE void gather(const Chunks& round) {
    if constexpr (Device::kMovesAllPairs) {
      copy_round<kInbound>(round);
    } else {
      Base::gather(round);
    }
  }

  PC_DEVICE void send_parts(int64_t index) {
    if constexpr (Device::kMovesAllPairs) {
      copy_parts<kOutbound>(index, {});
    } else {
      Base::send_parts(index);
    }
  }

  PC_DEVICE void receive_parts(int64_t index, Span own) {
    if constexpr (Device::kMovesAllPairs) {
      copy_parts<kInbound>(index, own);
    } else {
      Base::receive_parts(index, own);
    }
  }

 private:
  using Base::Base;

  // How many chunks a link takes whatever its receiver does in this call.
  static constexpr int kSureSlots = kSlotsPerLink - Device::kSavesFences;

  enum class Flow { kOnlyOut, kOnlyIn, kBoth };

  PC_DEVICE Piece piece_at(Span span) const {
    return {job().input + span.offset, job().output + span.offset, static_cast<int>(span.bytes)};
  }

  template <End kEnd>
  PC_DEVICE void copy_round(const Chunks& round) {
    copy_pieces<kEnd>(round.chunk_bytes(),
                      [&](int peer) { return piece_at(peer == rank() ? Span{} : round[peer]); });
  }

  template <End kEnd>
  PC_DEVICE void copy_parts(int64_t index, Span own) {
    const Span longest = Chunks({0, job().longest_share}, job().plan.chunk_bytes)[index];
    copy_pieces<kEnd>(longest.bytes, [&](int peer) {
      const Span chunk = this->chunk_of_part(peer * kEnds + kEnd, index);
      std::byte* const data = call_.parts[peer * kEnds + kEnd].data + chunk.offset;
      return peer == rank() ? piece_at(own) : Piece{data, data, static_cast<int>(chunk.bytes)};
    });
  }

  // A slot takes the place of one side of each peer's piece.
  template <End kEnd, class PieceOf>
  PC_DEVICE void copy_pieces(int64_t longest, PieceOf piece_of) {
    run_step(
        kEnd == kOutbound ? Flow::kOnlyOut : Flow::kOnlyIn,
        [&](int end) { return end % kEnds == kEnd && piece_of(end / kEnds).bytes > 0; },
        [&](int end) {
          if (end % kEnds == kEnd) call_.links.set_piece(end / kEnds, piece_of(end / kEnds));
        },
        [&](auto& mover) { mover.copy_pieces(static_cast<int>(longest)); });
  }

  template <class Prepare, class Move>
  PC_DEVICE void step(RankSet from, RankSet to, Prepare prepare, Move move) {
    const Flow flow = this->only_sends(from, to)   ? Flow::kOnlyOut
                      : to.without(rank()).empty() ? Flow::kOnlyIn
                                                   : Flow::kBoth;
    const auto has_chunk = [&](int end) {
      return (end % kEnds == kInbound ? from : to).has(end / kEnds);
    };
    run_step(flow, has_chunk, prepare, move);
  }

  // `has_chunk(end)` says which ends take part. The waiter of each end first calls `prepare(end)`.
  template <class HasChunk, class Prepare, class Move>
  PC_DEVICE void run_step(Flow flow, HasChunk has_chunk, Prepare prepare, Move move) {
    const Device& device = call_.device;
    const bool has_held = Device::kSavesFences && holds_;
    if (has_held) call_.failed = device.any(call_.failed);
    holds_ = false;
    // No long wait depends on a peer's part in this call until all ranks are known to make the same
    // one.
    const bool needs_headers = flow != Flow::kOnlyOut || first_steps_ == kSureSlots;
    constexpr bool kMergesWaits = Device::kSavesFences && !kSharesHeaderCheck<Device>;
    if (needs_headers && !kMergesWaits) call_.check_headers();
    if (call_.failed) return;

    const auto takes_part = [&](int end) { return end / kEnds != rank() && has_chunk(end); };
    for_ends(device.waiters(), [&](int end) {
      prepare(end);
      if (takes_part(end)) take_slot(end);
    });
    for_ends(device.signallers(), [&](int end) {
      if (takes_part(end)) ++call_.links.signalled[end].steps;
    });
    if (!(kMergesWaits && needs_headers && !call_.is_checked() && await_headers_and_slots())) {
      if (call_.failed) return;
      call_.failed = device.any_worker(!await_slots(/*is_brief=*/false));
    }
    if (!call_.failed) device.with_mover(move);

    holds_ = Device::kSavesFences && flow == Flow::kOnlyIn && first_steps_ > 0 && !has_held;
    first_steps_ = smaller(first_steps_ + 1, int{kSureSlots});
    // The barrier that ends the step is put off too.
    if (holds_) return;
    call_.failed = device.any(call_.failed);
    if (!call_.failed) for_ends(device.signallers(), [&](int end) { signal(end); });
  }

  template <class Turn, class Body>
  PC_DEVICE void for_ends(Turn turn, Body body) const {
    take(turn, size() * kEnds, body);
  }

  PC_DEVICE EndCounts* saved_counts() const {
    return call_.group.layout.counts(call_.group.own(), call_.device.block());
  }

  PC_DEVICE void open_ends() {
    const auto& group = call_.group;
    const int block = call_.device.block();
    for_ends(call_.device.waiters(), [&](int end) {
      const int peer = end / kEnds;
      const bool inbound = end % kEnds == kInbound;
      std::byte* const inbox = call_.guard.inbox(peer);
      call_.links.waited[end] = {
          saved_counts()[end],
          group.layout.slot(inbound ? inbox : group.workspaces[peer], inbound ? rank() : peer,
                            block, inbound ? peer : rank(), 0),
          &group.layout.flags(inbox, block, peer).peer_steps[end % kEnds]};
    });
    for_ends(call_.device.signallers(), [&](int end) {
      const int peer = end / kEnds;
      const uint64_t steps = saved_counts()[end].steps;
      const bool may_be_held = Device::kSavesFences && end % kEnds == kInbound && peer != rank();
      Flags& flags = group.layout.flags(group.workspaces[peer], block, rank());
      call_.links.signalled[end] = {steps, steps - may_be_held, &flags.peer_steps[1 - end % kEnds]};
    });
  }

  // Only a step has a barrier after the signallers' loads, and only a step changes a count.
  PC_DEVICE void save_counts() {
    for_ends(call_.device.waiters(), [&](int end) {
      if (first_steps_ > 0) saved_counts()[end] = call_.links.waited[end].counts;
    });
  }

  PC_DEVICE void take_slot(int end) {
    WaiterEnd& own = call_.links.waited[end];
    const auto slot = static_cast<uint32_t>(own.counts.steps++ % kSlotsPerLink);
    call_.links.slots[end] =
        own.first_slot + slot * static_cast<uint32_t>(call_.group.layout.slot_bytes());
  }

  // Waits until each slot that this thread has taken is full if inbound, or else free.
  PC_DEVICE bool await_slots(bool is_brief) {
    bool are_ready = true;
    for_ends(call_.device.waiters(), [&](int end) {
      WaiterEnd& own = call_.links.waited[end];
      // How far this end may be ahead of the other.
      const uint64_t lead = end % kEnds == kInbound ? 0 : kSlotsPerLink;
      if (!are_ready || own.counts.peer_steps + lead >= own.counts.steps) return;
      are_ready = call_.guard.await_flag(end / kEnds, own.flag, own.counts.steps - lead,
                                         own.counts.peer_steps, is_brief);
    });
    return are_ready;
  }

  // Checks the headers, and with the same barrier learns whether the slots are ready. The wait for
  // those is brief, because a peer that has seen a third rank's header differ may never send.
  PC_DEVICE bool await_headers_and_slots() {
    const bool is_bad = call_.await_headers();
    const bool are_ready = !call_.device.any(is_bad || !await_slots(/*is_brief=*/true));
    call_.settle_headers(!are_ready && call_.device.any(is_bad));
    return are_ready;
  }

  // Tells the peer's opposite end of the slots with which the block is done.
  PC_DEVICE void signal(int end) {
    SignallerEnd& own = call_.links.signalled[end];
    if (own.told == own.steps) return;
    Device::store_release(own.flag, own.told = own.steps);
    Device::wake(call_.group.workspaces[end / kEnds]);
  }

  int first_steps_ = 0;  // counts no further than kSureSlots
  bool holds_ = false;   // the last step's credits
};

}  // namespace pc
