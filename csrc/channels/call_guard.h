// What every protocol needs around its data: headers, bounded waits and the record of a failure.
#pragma once

#include "channels/hold.h"
#include "channels/long_wait.h"
#include "core/job.h"

namespace pc {

// One thread's handle on the running call. `Device` is described in channels/handshake.h.
template <class Device>
class CallGuard {
 public:
  using Group = typename Device::Group;
  using Job = typename Device::Job;

  PC_DEVICE CallGuard(const Group& group, const Job& job, uint64_t sequence)
      : group_(group), job_(job), sequence_(sequence) {}

  PC_DEVICE uint64_t sequence() const { return sequence_; }

  // The workspace of this rank that the peer writes. cuda/group.h says what a detour is.
  PC_DEVICE std::byte* inbox([[maybe_unused]] int peer) const {
    if constexpr (Device::kHasDetours) {
      return group_.inbox(peer);
    } else {
      return group_.own();
    }
  }

  // Blocks of one launch may fail at different times, but all give the same answer to this.
  PC_DEVICE bool follows_a_failure() const {
    const uint64_t failed_call = Device::load_relaxed(&own_state().failed_call);
    return failed_call != 0 && failed_call < sequence_;
  }

  // For a thread of a call that has failed, once the peers and the host have been told.
  PC_DEVICE void hold_stream() const {
    if constexpr (Device::kHasStream) pc::hold_stream<Device>(group_.control->hold, job_.ticket);
  }

  PC_DEVICE void send_header(int peer, const Signature& signature, double weight,
                             uint64_t place) const {
    const Header header = Header::of(sequence_, signature, weight, place);
    uint64_t* words =
        Layout::greeting(group_.workspaces[peer], group_.rank, sequence_).header.words;
    PC_UNROLL
    for (int word = 0; word < Header::kPlaceWord; ++word) {
      Device::store_relaxed(&words[word], header.words[word]);
    }
    // The end of the last kernel may leave its clearing of packets on the way over PCIe.
    if (place == Header::kNoPlace && !has_detour(peer)) {
      Device::store_relaxed(&words[Header::kPlaceWord], header.words[Header::kPlaceWord]);
    } else {
      Device::store_release(&words[Header::kPlaceWord], header.words[Header::kPlaceWord]);
    }
    Device::wake(group_.workspaces[peer]);
  }

  // Of a header that has arrived. The first also acquires the tensor at that place.
  PC_DEVICE uint64_t acquire_place(int peer) const {
    return Header::value_of(Device::load_acquire(&header_from(peer).words[Header::kPlaceWord]));
  }
  PC_DEVICE uint64_t place(int peer) const {
    return Header::value_of(Device::load_relaxed(&header_from(peer).words[Header::kPlaceWord]));
  }

  PC_DEVICE bool has_failed(int peer) const {
    return Device::load_relaxed(&notice_from(peer).kind) != 0;
  }

  PC_DEVICE bool is_gone(int peer) const {
    return RankSet{Device::load_relaxed(&group_.control->gone)}.has(peer);
  }

  // For a peer of which one of those two is true.
  PC_DEVICE void fail_with(int peer) const {
    gives_up(*this, peer, &notice_from(peer).kind, ~uint64_t{0}, 0);
  }

  // Both waits return false once the call has failed.
  PC_DEVICE bool await_header(int peer, Header& header) const {
    typename Device::Backoff backoff(group_);
    while (!(header = read_header(peer)).is_for(sequence_)) {
      if (backoff.pause() && !may_go_on(peer, nullptr, 0, backoff)) return false;
    }
    return true;
  }

  // Waits until the peer has made `flag` at least `target`, and acquires what it did before. A
  // brief wait returns false where another would first look for failures.
  PC_DEVICE bool await_flag(int peer, const uint64_t* flag, uint64_t target, uint64_t& seen,
                            bool is_brief = false) const {
    typename Device::Backoff backoff(group_);
    while ((seen = Device::load_acquire(flag)) < target) {
      if (backoff.pause() && (is_brief || !may_go_on(peer, flag, target, backoff))) return false;
    }
    return true;
  }

  // The look for failures that such a wait takes whenever its backoff says so.
  PC_DEVICE bool may_go_on(int peer, const uint64_t* flag, uint64_t target,
                           typename Device::Backoff& backoff) const {
    return !gives_up(*this, peer, flag, target, backoff.waited_ns());
  }

  // For a wait whose word will hold again what it held, and would then seem to go on.
  PC_DEVICE void forget_wait() const { show({0}); }

  // Once all of the block's waits are over, for peers that cannot see their words.
  PC_DEVICE void end_waits() const {
    if constexpr (Device::kHasDetours) {
      if (group_.detours) forget_wait();
    }
  }

  // Every header must have arrived. Peers need no notice, as they can tell from their own.
  PC_DEVICE_NOINLINE static void record_mismatch(const CallGuard guard, const Part* parts) {
    if (!guard.is_first_to_fail()) return;
    Fault& fault = guard.group_.control->fault;
    PC_NO_UNROLL
    for (int peer = 0; peer < guard.group_.size(); ++peer) {
      const uint64_t* words = guard.header_from(peer).words;
      fault.calls[peer] =
          Header{{Device::load_relaxed(words), Device::load_relaxed(words + 1)}}.signature();
      if (guard.job_.uneven) fault.expected_bytes[peer] = parts[peer * kEnds + kInbound].bytes;
    }
    guard.record(FaultKind::kMismatch, {});
    guard.hold_stream();
  }

  // Records the first failure, and tells the peers.
  PC_DEVICE void fail(FaultKind kind, RankSet ranks, bool relayed = false) const {
    if (!is_first_to_fail()) return;
    const FaultKind seen_from_outside = kind == FaultKind::kAborted ? FaultKind::kPeerLost : kind;
    // A lost peer's workspace may be gone with it.
    const RankSet gone{Device::load_relaxed(&group_.control->gone)};
    PC_NO_UNROLL
    for (int peer = 0; peer < group_.size(); ++peer) {
      if (peer == group_.rank || gone.has(peer)) continue;
      Notice& notice = Layout::mailbox(group_.workspaces[peer], group_.rank).notice;
      notice.ranks = ranks.bits;
      Device::store_release(&notice.kind, static_cast<uint64_t>(seen_from_outside));
      Device::wake(group_.workspaces[peer]);
    }
    group_.control->fault.relayed = relayed;
    record(kind, ranks);
  }

 private:
  PC_DEVICE OwnState& own_state() const { return Layout::own_state(group_.own()); }

  PC_DEVICE bool has_detour([[maybe_unused]] int peer) const {
    if constexpr (Device::kHasDetours) {
      return group_.has_detour(peer);
    } else {
      return false;
    }
  }

  PC_DEVICE const Header& header_from(int peer) const {
    return Layout::greeting(inbox(peer), peer, sequence_).header;
  }

  PC_DEVICE Header read_header(int peer) const {
    const Header& place = header_from(peer);
    Header header;
    PC_UNROLL
    for (int word = 0; word < Header::kWords; ++word) {
      header.words[word] = Device::load_relaxed(&place.words[word]);
    }
    return header;
  }

  // For the slow path, where short code counts for more than loads that overlap.
  PC_DEVICE bool has_header(int peer) const {
    PC_NO_UNROLL
    for (const uint64_t& word : header_from(peer).words) {
      if (!Header::is_for(sequence_, Device::load_relaxed(&word))) return false;
    }
    return true;
  }

  PC_DEVICE const Notice& notice_from(int peer) const {
    return Layout::mailbox(inbox(peer), peer).notice;
  }

  // The slow path of a wait for `peer`'s flag or, with no flag, for the headers. A peer that has
  // left matters only to those who wait for it, and only if it left without doing its part: so
  // what is still awaited is read after who has left.
  PC_DEVICE_NOINLINE static bool gives_up(const CallGuard guard, int peer, const uint64_t* flag,
                                          uint64_t target, uint64_t waited_ns) {
    if (Device::load_relaxed(&guard.own_state().failed_call) != 0) return true;
    const Control& control = *guard.group_.control;
    const RankSet gone{Device::load_acquire(&control.gone)};
    const uint64_t* word = flag ? flag : &guard.header_from(peer).words[Header::kWords - 1];
    const uint64_t held = Device::load_relaxed(word);
    RankSet awaited;
    const Notice* notice = nullptr;  // of the lowest of those that has failed
    PC_NO_UNROLL
    for (int rank = guard.group_.size(); rank-- > 0;) {
      if (flag ? rank != peer : rank == guard.group_.rank) continue;
      const Notice& its_notice = guard.notice_from(rank);
      const bool has_failed = Device::load_acquire(&its_notice.kind) != 0;
      const bool has_come = flag ? Device::load_acquire(flag) >= target : guard.has_header(rank);
      if (has_come) continue;
      awaited = awaited | RankSet::only(rank);
      if (has_failed) notice = &its_notice;
    }
    if (awaited.empty()) return false;
    if (waited_ns > 0 && awaited.has(peer)) guard.show_wait(peer, word, held);
    waited_ns = guard.timed_part_of(waited_ns);
    if (waited_ns >= Wait::kShownAfterNs) guard.tell_host(awaited, !flag, waited_ns);

    FaultKind kind = FaultKind::kPeerLost;
    RankSet ranks = awaited & gone;
    if (Device::load_relaxed(&control.abort) != 0) {
      kind = FaultKind::kAborted;
      ranks = RankSet::only(guard.group_.rank);
      notice = nullptr;
    } else if (notice) {
      kind = static_cast<FaultKind>(Device::load_relaxed(&notice->kind));
      ranks = {notice->ranks};
    } else if (ranks.empty()) {
      if (waited_ns == 0 || waited_ns < guard.timeout_ns()) return false;
      kind = FaultKind::kTimeout;
      ranks = guard.first_causes(awaited, gone);
    }
    guard.fail(kind, ranks, /*relayed=*/notice != nullptr);
    guard.hold_stream();
    return true;
  }

  PC_DEVICE uint64_t timeout_ns() const {
    if (group_.timeout_ns != kTimeoutInControl) return group_.timeout_ns;
    return Device::load_relaxed(&group_.control->timeout_ns);
  }

  // Leaves out the time before the program began to wait for the call. Only messages have such
  // a time, and a lane has one wait at a time.
  PC_DEVICE uint64_t timed_part_of(uint64_t waited_ns) const {
    if (job_.ticket == 0) return waited_ns;
    Control& control = *group_.control;
    const uint64_t first_untimed = Device::load_relaxed(&control.first_untimed_ticket);
    if (first_untimed == 0) return waited_ns;
    const bool is_awaited = job_.ticket < first_untimed;
    const uint64_t untimed_ns = Device::load_relaxed(&control.untimed_ns);
    if (is_awaited && waited_ns >= untimed_ns) return waited_ns - untimed_ns;
    // Either nobody waits yet, or the stored time is that of an earlier wait.
    Device::store_relaxed(&control.untimed_ns, waited_ns);
    return 0;
  }

  PC_DEVICE void show_wait(int peer, const uint64_t* word, uint64_t held) const {
    const int64_t offset = reinterpret_cast<const std::byte*>(word) - inbox(peer);
    show(LongWait::of(peer, has_detour(peer), offset, held));
  }

  PC_DEVICE void show(LongWait wait) const {
    Device::store_relaxed(&own_state().last_waits[Device::block()], wait.bits);
    if constexpr (Device::kHasDetours) {
      if (!group_.detours) return;
      OwnState& on_host = Layout::own_state(group_.own_on_host);
      Device::store_relaxed(&on_host.last_waits[Device::block()], wait.bits);
    }
  }

  PC_DEVICE void tell_host(RankSet awaited, bool for_headers, uint64_t waited_ns) const {
    Wait& wait = group_.control->wait;
    Device::store_relaxed(&wait.sequence, sequence_);
    Device::store_relaxed(&wait.timeout_ns, timeout_ns());
    Device::store_relaxed(&wait.ranks, awaited.bits);
    Device::store_relaxed(&wait.for_headers, for_headers);
    Device::store_relaxed(&wait.call.count, job_.signature.count);
    Device::store_relaxed(&wait.call.fields, job_.signature.fields);
    Device::store_release(&wait.waited_ns, waited_ns);
  }

  // Only a rank that has timed out loads from a peer's workspace.
  PC_DEVICE RankSet awaited_by(int rank) const {
    std::byte* workspace = group_.workspaces[rank];
    RankSet awaited;
    PC_NO_UNROLL
    for (int block = 0; block < group_.layout.blocks(); ++block) {
      const LongWait wait{Device::load_relaxed(&Layout::own_state(workspace).last_waits[block])};
      if (wait.bits == 0) continue;
      const auto* word = reinterpret_cast<const uint64_t*>(workspace + wait.offset());
      const bool is_in_sight = wait.is_on_host() == has_detour(rank);
      if (is_in_sight && !wait.goes_on(Device::load_relaxed(word))) continue;
      awaited = awaited | RankSet::only(wait.peer());
    }
    return awaited;
  }

  // When a rank stalls in the middle of a call, most others wait for a peer that only waits in its
  // turn. This follows such chains to the ranks that wait for no one.
  PC_DEVICE RankSet first_causes(RankSet awaited, RankSet gone) const {
    RankSet causes;
    RankSet met = awaited;
    PC_NO_UNROLL
    for (RankSet left = awaited; !left.empty();) {
      const int rank = left.pop_lowest();
      const RankSet next = gone.has(rank) ? RankSet() : awaited_by(rank);
      if (next.empty() && rank != group_.rank) causes = causes | RankSet::only(rank);
      left = left | RankSet{next.bits & ~met.bits};
      met = met | next;
    }
    return causes.empty() ? awaited : causes;
  }

  PC_DEVICE bool is_first_to_fail() const {
    return Device::exchange(&own_state().failed_call, sequence_) == 0;
  }

  PC_DEVICE void record(FaultKind kind, RankSet ranks) const {
    Fault& fault = group_.control->fault;
    fault.sequence = sequence_;
    fault.timeout_ns = timeout_ns();
    fault.ranks = ranks;
    fault.calls[group_.rank] = job_.signature;
    Device::store_release(&fault.kind, static_cast<uint64_t>(kind));
  }

  const Group& group_;
  const Job& job_;
  uint64_t sequence_;
};

}  // namespace pc
