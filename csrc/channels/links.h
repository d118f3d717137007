// A block's working state, and how its threads share the work on it.
#pragma once

#include "core/reducers.h"
#include "core/workspace.h"

namespace pc {

// The indices first, first + stride, ... that one thread serves.
struct Turns {
  static constexpr int kNone = 1 << 20;
  int first;
  int stride;
};

template <class Body>
PC_DEVICE void take(Turns turns, int count, Body body) {
  PC_NO_UNROLL
  for (int index = turns.first; index < count; index += turns.stride) body(index);
}

// The turn of a thread among `kThreads`, which needs no loop if they are enough for every rank's
// ends and for every block.
template <int kThreads>
struct TurnAmong {
  int first;  // or Turns::kNone
};

template <int kThreads, class Body>
PC_DEVICE void take(TurnAmong<kThreads> turn, int count, Body body) {
  if constexpr (kThreads < kMaxBlocks) {
    take(Turns{turn.first, kThreads}, count, body);
  } else if (turn.first < count) {
    body(turn.first);
  }
}

// For a thread that is known at compile time to have none.
struct NoTurn {};

template <class Body>
PC_DEVICE void take(NoTurn, int, Body) {}

// What the waiters know of one end of a link.
struct alignas(16) WaiterEnd {
  EndCounts counts;
  std::byte* first_slot;
  const uint64_t* flag;  // which the peer raises
};

// The same for the signallers, who may be a step behind.
struct SignallerEnd {
  uint64_t steps;
  uint64_t told;   // the steps that the peer knows of
  uint64_t* flag;  // in the peer's workspace
};

// The bytes that a step copies for one rank.
struct Piece {
  const std::byte* from;
  std::byte* to;
  int bytes;
};

// Arrays of ends are indexed by peer * kEnds + end.
template <int kMostRanks>
struct Links {
  WaiterEnd waited[kMostRanks * kEnds];
  SignallerEnd signalled[kMostRanks * kEnds];
  alignas(16) std::byte* slots[kMostRanks * kEnds];  // where the current step's chunk starts
  int piece_bytes[kMostRanks];
  uint64_t places[kMostRanks];  // that the peers offer
  Factor weights[kMostRanks];

  PC_INLINE const std::byte* inbox(int peer) const { return slots[peer * kEnds + kInbound]; }
  PC_INLINE std::byte* outbox(int peer) const { return slots[peer * kEnds + kOutbound]; }

  PC_INLINE void set_piece(int rank, const Piece& piece) {
    slots[rank * kEnds + kInbound] = const_cast<std::byte*>(piece.from);
    slots[rank * kEnds + kOutbound] = piece.to;
    piece_bytes[rank] = piece.bytes;
  }
};

}  // namespace pc
