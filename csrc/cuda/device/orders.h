// How the last warp of a block, the *control warp*, has the workers move the bytes of a step. It
// alone runs the algorithm, and can thus prepare a step while they move the one before.
#pragma once

#include "channels/links.h"
#include "cuda/device/tiles.h"

namespace pc::gpu {

enum class Task { kCopy, kReduce, kSendPieces, kReceivePieces };

// The addresses of the slots, and any pieces, are in Links. Whole words need no packing.
struct alignas(16) Order {
  int64_t offset;
  int bytes;  // with pieces, at least those of the longest
  Task task;
  int stage;
  int is_last;  // the workers may then leave without another barrier
  uint32_t from;
  uint32_t to;

  PC_DEVICE static Order of(Task task, const Transfer& transfer) {
    return {transfer.span.offset,
            static_cast<int>(transfer.span.bytes),
            task,
            static_cast<int>(transfer.stage),
            false,
            static_cast<uint32_t>(transfer.from.bits),
            static_cast<uint32_t>(transfer.to.bits)};
  }

  PC_DEVICE static Order for_pieces(End end, int64_t longest) {
    const Task task = end == kOutbound ? Task::kSendPieces : Task::kReceivePieces;
    return of(task, {{0, longest}, {}, {}, Stage::kWhole});
  }

  PC_DEVICE Transfer transfer() const {
    return {{offset, bytes}, {from}, {to}, static_cast<Stage>(stage)};
  }
};

// Whether a mover is that of all_pairs_mover.h.
template <class Mover>
constexpr bool kIsForAllPairs = false;

// The whole block meets before and after each order. The control warp passes true to dismiss the
// workers.
PC_DEVICE bool meet_block(bool dismisses = false) {
  return barrier_any<0>(block_threads(), dismisses);
}

// For the workers. True if they were dismissed right after an order, as they are if it was the last
// of a call that has succeeded.
template <class Mover, bool kReduces, class Args>
PC_DEVICE bool carry_out_orders(const Args& args, const Links<kMaxGpuRanks>& links) {
  PC_NO_UNROLL
  while (!meet_block()) {
    const Order order = block_shared<Order>();
    const End end = order.task == Task::kSendPieces ? kOutbound : kInbound;
    if (Mover mover(args, links); order.task == Task::kReduce) {
      if constexpr (kReduces) mover.reduce(order.transfer());
    } else if (order.task == Task::kCopy) {
      mover.copy(order.transfer());
    } else if constexpr (kIsForAllPairs<Mover>) {
      mover.copy_pieces(end, order.bytes);
    } else if constexpr (std::is_same_v<Args, KernelArgs>) {  // a message has no pieces
      copy_piece_by_piece(mover, links, end, args.group.rank, args.group.size());
    }
    if (order.is_last || meet_block()) return true;
  }
  return false;
}

}  // namespace pc::gpu
