// Small calls on a GPU that cuda/device/word_channel.h does not serve. A *packet* is four bytes of
// data and a flag in one 64-bit word, so data shows by itself that it has arrived: there is no
// fence, no separate flag, and no barrier after the one that checks the headers. Each thread
// follows its own packs through all steps, and after a failure each stops by itself.
//
// A whole call fits the peer's packet buffer, so nothing waits for room. A receiver clears what it
// has read, so the flag is a constant that cannot wrap. Only the end of the kernel orders that
// before the next header, which a peer must have seen before it writes this buffer again.
#pragma once

#include "channels/steps.h"
#include "cuda/device/packet_mover.h"

namespace pc::gpu {

template <class Reducer>
using PacketDevice = BlockDevice<PacketMover<Reducer>>;

template <class Reducer>
class PacketChannel : public Steps<PacketChannel<Reducer>, PacketDevice<Reducer>> {
  using Base = Steps<PacketChannel, PacketDevice<Reducer>>;
  using Base::call_;

 public:
  static constexpr Protocol kProtocol = Protocol::kPacket;
  using Base::Base;

  template <class Move>
  PC_DEVICE void step(RankSet from, RankSet to, Move move) {
    if (!this->only_sends(from, to)) call_.check_headers();
    if (call_.failed) return;
    PacketMover<Reducer> mover(call_, received_, sent_);
    move(mover);
    call_.failed = mover.has_failed();
    received_.count(from.without(this->rank()));
    sent_.count(to.without(this->rank()));
  }

 private:
  StepCounts received_, sent_;
};

// Rings and trees have no registers to check the headers in the middle of a step. With
// `kChecksFirst` they do so before their first, which adds one hop to their many.
template <class KernelProgram, class Reducer, bool kChecksFirst = false>
PC_KERNEL(kMaxThreads)
void kernel_of_packets(PC_KERNEL_PARAMETER KernelArgs args) {
  auto& links = block_shared<Links<kMaxGpuRanks>>();
  const PacketDevice<Reducer> device(args, links);
  Handshake<PacketDevice<Reducer>> call(device, args.group, args.job, args.parts, links);
  if (!call.begin()) return;
  if constexpr (kChecksFirst) call.check_headers();
  PacketChannel<Reducer> channel(call);
  KernelProgram::run(channel, args.job.chunks_of(block_index()));
  call.end();
}

}  // namespace pc::gpu
