// One thread's part in one step of cuda/device/packet_channel.h.
#pragma once

#include "cuda/device/accumulators.h"
#include "cuda/device/block_device.h"
#include "cuda/device/kernel_reducers.h"
#include "cuda/device/pack_as_packets.h"

namespace pc::gpu {

// How many steps each of a rank's links has taken in one direction. Only a ring takes more than
// two on a link, and it has just one link in each direction, so one count serves for the rest.
class StepCounts {
 public:
  PC_DEVICE int operator[](int peer) const {
    return (used_ >> kMaxGpuRanks >> peer & 1) ? 2 + further_ : used_ >> peer & 1;
  }

  PC_DEVICE void count(RankSet peers) {
    const auto bits = static_cast<uint32_t>(peers.bits);
    further_ += (used_ >> kMaxGpuRanks & bits) != 0;
    used_ |= (used_ & bits) << kMaxGpuRanks | bits;
  }

 private:
  static_assert(2 * kMaxGpuRanks <= 32);

  uint32_t used_ = 0;  // a bit for each link with a step, and above those for each with two
  int further_ = 0;
};

// A sum in float32 of packs of the job's dtype, which is thus needed only to widen and to narrow.
class SumOfPacks {
 public:
  PC_DEVICE explicit SumOfPacks(const Job& job) : job_(job) {}

  PC_DEVICE void add(const Pack& pack, bool are_elements, const Factor& weight) {
    update([&](auto& total) {
      std::remove_reference_t<decltype(total)> values;
      values.load(&pack, are_elements, weight);
      total.combine(values);
    });
  }

  PC_DEVICE Pack result(bool finished) {
    Pack pack;
    update([&](auto& total) { total.store(&pack, finished, job_.divisor); });
    return pack;
  }

 private:
  template <class Body>
  PC_DEVICE void update(Body body) {
    AnySum::visit(job_, [&](auto reducer) {
      Accumulators<decltype(reducer)> total;
      memcpy(&total, lanes_, sizeof(total));
      body(total);
      memcpy(lanes_, &total, sizeof(total));
    });
  }

  const Job& job_;
  // Adding to a negative zero changes no value, not even a zero's sign.
  float lanes_[8] = {-0.f, -0.f, -0.f, -0.f, -0.f, -0.f, -0.f, -0.f};
};

template <class KernelReducer>
class PacketMover {
  using Device = BlockDevice<PacketMover>;

 public:
  static constexpr bool kSharesCode = kIsShared<KernelReducer>;

  PC_DEVICE PacketMover(const Handshake<Device>& call, StepCounts received, StepCounts sent)
      : call_(call), args_(call.device.args), received_(received), sent_(sent) {}

  PC_DEVICE bool has_failed() const { return failed_; }

  PC_DEVICE void copy(const Transfer& transfer) { copy_part(transfer, nullptr); }

  PC_DEVICE void copy_part(const Transfer& transfer, std::byte* data) {
    const DenseTensor tensor = DenseTensor::of(args_.job, data);
    for_packs(transfer.span, [&](auto place) {
      const int from[] = {transfer.from.lowest()};
      Pack pack[1];
      if (from[0] == rank()) {
        pack[0] = place.load(tensor, 0);
      } else if (!receive(from, place.at, pack)) {
        return false;
      }
      store(transfer.to, tensor, place, pack[0]);
      return true;
    });
  }

  PC_DEVICE void reduce(const Transfer& transfer) {
    for_packs(transfer.span, [&](auto place) { return reduce_pack(transfer, place); });
  }

 private:
  static constexpr int kNoRank = -1;
  // Polled together, so that their loads overlap. In a ring there are only two.
  static constexpr int kSources = 2;

  PC_DEVICE int rank() const { return args_.group.rank; }
  PC_DEVICE DenseTensor own_tensor() const { return DenseTensor::of(args_.job); }

  // `body` returns false once the call has failed.
  template <class Body>
  PC_DEVICE void for_packs(Span span, Body body) {
    const int bytes = static_cast<int>(span.bytes);
    const int stride = block_threads() * kPackBytes;
    PC_NO_UNROLL
    for (int at = turn_ * kPackBytes; at < bytes && !failed_; at += stride) {
      failed_ = !body(Place<1, true>{span.offset, at, bytes});
    }
    turn_ -= round_up(smaller(bytes, stride), kRowBytes) / kPackBytes;
    if (turn_ < 0) turn_ += block_threads();
  }

  PC_DEVICE bool reduce_pack(const Transfer& transfer, Place<1, true> place) const {
    SumOfPacks total(args_.job);
    PC_NO_UNROLL
    for (RankSet left = on_gpus(transfer.from); !left.empty();) {
      int ranks[kSources];
      PC_UNROLL
      for (int& source : ranks) source = left.empty() ? kNoRank : left.pop_lowest();
      Pack packs[kSources];
      if (!receive(ranks, place.at, packs)) return false;
      PC_UNROLL
      for (int index = 0; index < kSources; ++index) {
        if (ranks[index] == kNoRank) break;
        const bool is_own = ranks[index] == rank();
        if (is_own) packs[index] = place.load(own_tensor(), 0);
        total.add(packs[index], gives_elements(transfer.stage, is_own), weight_of(ranks[index]));
      }
    }
    store(transfer.to, own_tensor(), place, total.result(finishes(transfer.stage)));
    return true;
  }

  // The shared copy is safe to read only once the headers have been checked.
  PC_DEVICE Factor weight_of(int source) const {
    return call_.is_checked() ? call_.links.weights[source] : Factor::of(call_.weight());
  }

  PC_DEVICE PackAsPackets packets_in(std::byte* workspace, int owner, int writer, int step,
                                     int at) const {
    const Plan& plan = args_.job.plan;
    std::byte* first =
        args_.group.layout.packets(workspace, owner, writer, call_.guard.sequence()) +
        ((block_index() * plan.link_steps + step) * 2 * plan.packet_bytes + at);
    return PackAsPackets::of(first, plan.packet_bytes);
  }

  PC_DEVICE PackAsPackets inbox(int peer, int at) const {
    return packets_in(args_.group.packet_inbox, rank(), peer, received_[peer], at);
  }

  // Takes a pack from each of the ranks that is a peer. False if the call has failed.
  template <int kCount>
  PC_DEVICE bool receive(const int (&ranks)[kCount], int at, Pack (&packs)[kCount]) const {
    const auto for_peers = [&](auto body) {
      PC_UNROLL
      for (int index = 0; index < kCount; ++index) {
        if (ranks[index] != kNoRank && ranks[index] != rank()) body(index);
      }
    };
    BlockSync::Backoff backoff(args_.group);
    PC_NO_UNROLL
    while (true) {
      PackAsPackets::Found found[kCount] = {};
      for_peers([&](int index) { found[index] = inbox(ranks[index], at).poll(); });
      int late = kNoRank;
      for_peers([&](int index) {
        if (!found[index].has_come()) late = ranks[index];
      });
      if (late == kNoRank) {
        PC_UNROLL
        for (int index = 0; index < kCount; ++index) packs[index] = found[index].pack();
        break;
      }
      if (backoff.pause() &&
          !call_.guard.may_go_on(late, PackAsPackets::first_missing(inbox(late, at)),
                                 PackAsPackets::kFull, backoff)) {
        return false;
      }
    }
    if (backoff.has_looked()) call_.guard.forget_wait();
    for_peers([&](int index) { inbox(ranks[index], at).clear(); });
    return true;
  }

  PC_DEVICE void store(RankSet to, const DenseTensor& tensor, Place<1, true> place,
                       const Pack& pack) const {
    PC_NO_UNROLL
    for (RankSet peers = to.without(rank()); !peers.empty();) {
      const int peer = peers.pop_lowest();
      packets_in(args_.group.workspaces[peer], peer, rank(), sent_[peer], place.at).send(pack);
    }
    if (to.has(rank())) place.store(tensor, 0, pack);
  }

  const Handshake<Device>& call_;
  const KernelArgs& args_;
  const StepCounts received_, sent_;
  // This thread's place in the next chunk. A step's first chunk starts at thread 0, so one thread
  // both sends an element and overwrites it. Further chunks start at further warps, and are thus
  // moved side by side.
  int turn_ = thread_index();
  bool failed_ = false;
};

}  // namespace pc::gpu
