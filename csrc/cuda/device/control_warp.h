// One warp as a channel's Device. Its lanes both wait and signal, and its mover gives orders.
#pragma once

#include "channels/direct.h"
#include "cuda/device/block_device.h"
#include "cuda/device/orders.h"

namespace pc::gpu {

// `Block` is a BlockDevice.
template <class Block>
class ControlWarp : public Block {
 public:
  static constexpr bool kIsLean = kIsForAllPairs<typename Block::Mover>;

  PC_DEVICE explicit ControlWarp(const Block& block) : Block(block) {}

  PC_DEVICE static int lane() { return thread_index() % kWarpThreads; }
  PC_DEVICE TurnAmong<kWarpThreads> waiters() const { return {lane_}; }
  PC_DEVICE TurnAmong<kWarpThreads> signallers() const { return {lane_}; }
  PC_DEVICE static bool any(bool flag) { return warp_barrier_any(flag); }

  // The terms must add exactly, since each lane has an order of its own.
  template <class TermAt>
  PC_DEVICE double add_up(int count, TermAt term_at) const {
    double total = 0;
    take(waiters(), count, [&](int index) { total += term_at(index); });
    PC_UNROLL
    for (int mask = 1; mask < kWarpThreads; mask *= 2) {
      const auto bits = bit_cast<uint64_t>(total);
      const uint64_t high = shuffle_xor(static_cast<uint32_t>(bits >> 32), mask);
      total += bit_cast<double>(high << 32 | shuffle_xor(static_cast<uint32_t>(bits), mask));
    }
    return total;
  }

  // The workers must have finished the order before.
  PC_DEVICE void give(const Order& order) const {
    if (lane_ == 0) {
      block_shared<Order>() = order;
      if constexpr (kIsLean) {
        // Such a mover finds the tensor's side of a reduction in Links too.
        const KernelArgs& args = this->args;
        std::byte** own = &this->links.slots[args.group.rank * kEnds];
        if (order.task == Task::kReduce) {
          own[kInbound] = const_cast<std::byte*>(args.job.input) + order.offset;
          own[kOutbound] = args.job.output + order.offset;
        }
      }
    }
    meet_block();
  }

  // The warp is its own mover, for those who wait until each order has been carried out.
  template <class Move>
  PC_DEVICE bool move_unless(bool failed, Move move) const {
    if (failed) return true;
    move(*this);
    return meet_block();
  }
  PC_DEVICE void reduce(const Transfer& transfer) const {
    give(Order::of(Task::kReduce, transfer));
  }
  PC_DEVICE void receive_pieces(int64_t longest) const {
    give(Order::for_pieces(kInbound, longest));
  }

 private:
  const int lane_ = lane();
};

}  // namespace pc::gpu

template <class Block>
constexpr bool pc::kGivesOrders<pc::gpu::ControlWarp<Block>> = true;

template <class Block>
constexpr bool pc::kAddsTogether<pc::gpu::ControlWarp<Block>> = true;

template <class Block>
struct pc::FailsAs<pc::gpu::ControlWarp<Block>> {
  using Type = Block;
};
