// How the block of a small call waits. Its last warp, the *supervisor*, sends and checks the
// headers, keeps the flight record and looks for failures. The others, the *workers*, thus have
// nothing but the data in their instructions and registers.
//
// Both poll at the same time, and then meet at a barrier. If that shows that a worker still lacks a
// packet, the supervisor looks for failures, and a second barrier tells the workers whether to poll
// again. The supervisor comes to the first barrier only once it has all headers or has given up.
#pragma once

#include "cuda/device/word_device.h"

namespace pc::gpu {

// A packet's flag.
constexpr uint64_t kFull = uint64_t{1} << 32;

// The address of a packet that has not come, with its writer in the bits that alignment leaves
// free.
struct MissingPacket {
  uint64_t bits;

  PC_DEVICE static MissingPacket of(const uint64_t* packet, uint32_t writer) {
    static_assert(kMaxWordRanks <= sizeof(*packet));
    return {reinterpret_cast<uintptr_t>(packet) | writer};
  }
  PC_DEVICE int writer() const { return bits % kMaxWordRanks; }
  PC_DEVICE const uint64_t* packet() const { return reinterpret_cast<uint64_t*>(bits - writer()); }
};

PC_DEVICE bool any_in_block(bool flag) { return barrier_any<0>(block_threads(), flag); }

// For all workers. Waits until poll() is true in each that `polls`, and the headers agree. Returns
// false if the call has failed instead.
template <class Poll, class FindMissing>
PC_DEVICE bool await_packets(bool polls, Poll poll, FindMissing find_missing) {
  PC_NO_UNROLL
  while (true) {
    bool is_stuck = false;
    if (polls) {
      BlockSync::Backoff backoff(polls);
      PC_NO_UNROLL
      while (!poll()) {
        if (!backoff.pause()) continue;
        store_one_of(&block_shared<MissingPacket>().bits, find_missing().bits);
        is_stuck = true;
        break;
      }
    }
    if (!any_in_block(is_stuck)) return true;
    if (any_in_block(false)) return false;
  }
}

template <int kRanks>
class Supervisor {
  using Device = WordDevice<kRanks>;
  using Verdict = typename CallGuard<Device>::Verdict;

 public:
  PC_DEVICE Supervisor(const WordDevice<kRanks>& device, const WordArgs& args)
      : call_(device, args.group, args.job, /*parts=*/nullptr, Device::links()) {}

  // In each of `steps`, the workers call await_packets() once for every pass over the chunk.
  PC_DEVICE void run(int steps, int chunk_threads) {
    if (call_.guard.follows_a_failure()) {
      if (block_index() != 0 || Device::lane() != 0) return;
    } else {
      call_.weigh();
      call_.send_headers();
      const Verdict verdict = oversee(steps, chunk_threads);
      call_.count();
      if (verdict.kind == FaultKind::kNone) return;
      call_.guard.fail(verdict);
    }
    call_.guard.hold_stream();
  }

 private:
  // One loop serves the headers and the packets, so that the kernel has one look for failures.
  PC_DEVICE Verdict oversee(int steps, int chunk_threads) const {
    int left = chunk_threads;
    typename Device::Backoff backoff(call_.group);
    bool has_met = false;
    PC_NO_UNROLL
    while (true) {
      int late = -1;
      const uint64_t* packet = nullptr;
      bool agrees = true;
      if (!has_met) {
        PC_NO_UNROLL
        do {
          late = -1;
          agrees = call_.poll_headers(late);
        } while (late >= 0 && !backoff.pause());
        has_met = !warp_any(late >= 0);
        if (has_met && block_index() == 0 && Device::lane() == 0)
          call_.device.record_meeting(call_.guard.sequence());
        if (has_met) backoff = typename Device::Backoff(call_.group);
      }
      Verdict verdict;
      if (has_met) {
        if (!any_in_block(!agrees)) {
          // A packet will be cleared, and its wait would then seem to go on.
          if (backoff.has_looked()) call_.guard.forget_wait();
          if ((left -= workers()) <= 0) {
            if (--steps == 0) return {};
            left = chunk_threads;
          }
          backoff = typename Device::Backoff(call_.group);
          continue;
        }
        if (warp_any(!agrees)) {
          verdict = {true, agrees ? FaultKind::kNone : FaultKind::kMismatch};
        } else if (Device::lane() == 0) {
          const MissingPacket missing = block_shared<MissingPacket>();
          late = missing.writer();
          packet = missing.packet();
        }
      }
      if (late >= 0)
        verdict = call_.guard.look_for_failures(late, packet, kFull, backoff.waited_ns());
      if (!has_met) {
        if (!warp_any(verdict.ends)) continue;
        any_in_block(true);
      }
      if (any_in_block(verdict.ends)) return verdict;
    }
  }

  const Handshake<Device> call_;
};

}  // namespace pc::gpu
