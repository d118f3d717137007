// Moves the bytes of one round of cuda/device/switch_rounds.h, with the workers of a team.
#pragma once

#include "cuda/device/accumulators.h"
#include "cuda/device/kernel_reducers.h"
#include "cuda/device/tiles.h"
#include "cuda/switch_args.h"

namespace pc::gpu {

// Where one round lies.
struct SwitchRound {
  int64_t start;  // in the tensor, or in each part
  int bytes;      // from there on
  int buffer;     // its offset in the staging
};

// The switch moves whole packs, since the staging has room to spare and an offer has no others.
template <class Reducer>
class SwitchMover {
 public:
  static constexpr bool kReduces = !std::is_same_v<Reducer, NoReducer>;

  // This thread is number `worker` of `workers`.
  PC_DEVICE SwitchMover(const SwitchArgs& args, int worker, int workers)
      : args_(args),
        warp_(static_cast<uint32_t>(worker) / kWarpThreads),
        warps_(static_cast<uint32_t>(workers) / kWarpThreads),
        lane_bytes_(static_cast<uint32_t>(worker) % kWarpThreads * kPackBytes) {}

  PC_DEVICE void fill(const SwitchRound& round, const Factor& weight) const {
    for_staged_tiles<kOutbound>(round, [&](std::byte* data, std::byte* staging, int bytes) {
      copy({data, staging}, bytes, weight);
    });
  }

  PC_DEVICE void drain(const SwitchRound& round) const {
    for_staged_tiles<kInbound>(round, [&](std::byte* data, std::byte* staging, int bytes) {
      copy({staging, data}, bytes, Factor::of(1));
    });
  }

  // `piece` is this rank's, and `multicast` the address at which the switch finds it.
  PC_DEVICE void pass_through_switch(Span piece, std::byte* multicast) const {
    constexpr int kTileBytes = kSwitchPacks * kRowBytes;
    const Job& job = args_.job;
    const int bytes = static_cast<int>(piece.bytes);
    PC_NO_UNROLL
    for (int at = warp_ * kTileBytes + lane_bytes_; at < bytes; at += warps_ * kTileBytes) {
      if constexpr (kReduces) {
        reduce(multicast + at, {nullptr, job.output + piece.offset + at}, bytes - at);
      } else {
        broadcast({job.input + piece.offset + at, nullptr}, multicast + at, bytes - at);
      }
    }
  }

 private:
  static constexpr int kCopyPacks = Nvls::kCopyBytesPerThread / kPackBytes;
  static constexpr int kSwitchPacks = Nvls::kSwitchBytesPerThread / kPackBytes;
  // As many as a thread has predicate registers for, and one that needs no test.
  static constexpr int kTestedPacks = 8;

  // The warps take turns at the tiles of all parts. Which thread has a pack of a buffer does not
  // depend on the round, so one that has drained it may fill it again with no barrier between.
  template <End kEnd, class Body>
  PC_DEVICE void for_staged_tiles(const SwitchRound& round, Body body) const {
    constexpr int kTileBytes = kCopyPacks * kRowBytes;
    const int part_bytes = args_.staged.round_bytes;
    const int part_tiles = divide_up<uint32_t>(part_bytes, kTileBytes);
    PC_NO_UNROLL
    for (int part = 0, tile = warp_;; tile += warps_) {
      PC_NO_UNROLL
      for (; tile >= part_tiles; tile -= part_tiles) {
        if (++part == args_.part_count) return;
      }
      const int at = tile * kTileBytes + lane_bytes_;
      if (at >= round.bytes) continue;
      body(args_.parts[part * kEnds + kEnd].data + round.start + at,
           args_.multicast.staging + (round.buffer + part * part_bytes + at), round.bytes - at);
    }
  }

  PC_DEVICE static void copy(const DenseTensor& ends, int bytes, const Factor& weight) {
    for_places<kCopyPacks>(ends, bytes, [&](auto place) {
      Pack packs[decltype(place)::kPacks] = {};
      place.each([&](int pack) { packs[pack] = place.load(ends, pack); });
      if constexpr (kReduces) {
        if (weight.narrow != 1) place.each([&](int pack) { weigh(packs[pack], weight); });
      }
      place.each([&](int pack) { place.store(ends, pack, packs[pack]); });
    });
  }

  // The sum goes to every rank in an all-reduce, and otherwise to the tensor.
  PC_DEVICE void reduce(std::byte* multicast, DenseTensor tensor, int bytes) const {
    const Job& job = args_.job;
    const bool to_all = job.pattern == Pattern::kAllReduce;
    if (to_all) tensor = {}, bytes = round_up<uint32_t>(bytes, kPackBytes);
    for_places<kSwitchPacks>(tensor, bytes, [&](auto place) {
      Pack packs[decltype(place)::kPacks] = {};
      place.each([&](int pack) {
        packs[pack] = sum_over_ranks<typename Reducer::Format>(multicast + place[pack]);
      });
      if (const float divisor = job.divisor.narrow; divisor != 1) {
        place.each([&](int pack) { packs[pack] = divided(packs[pack], divisor); });
      }
      if (to_all) {
        place.each([&](int pack) { store_on_all_ranks(multicast + place[pack], packs[pack]); });
      } else {
        place.each([&](int pack) { place.store(tensor, pack, packs[pack]); });
      }
    });
  }

  PC_DEVICE static void broadcast(const DenseTensor& tensor, std::byte* multicast, int bytes) {
    for_places<kSwitchPacks>(tensor, bytes, [&](auto place) {
      Pack packs[decltype(place)::kPacks] = {};
      place.each([&](int pack) { packs[pack] = place.load(tensor, pack); });
      place.each([&](int pack) { store_on_all_ranks(multicast + place[pack], packs[pack]); });
    });
  }

  // Calls `body` with this thread's packs of a tile: many at once, or if they are not whole and
  // aligned one by one. `tensor` starts at the first of them, and has `bytes` from there on.
  template <int kPacks, class Body>
  PC_DEVICE static void for_places(const DenseTensor& tensor, int bytes, Body body) {
    constexpr int kFull = (kPacks - 1) * kRowBytes + kPackBytes;
    const int end = smaller(bytes, int{kFull});
    if (!tensor.has_aligned_packs() || end % kPackBytes != 0) {
      PC_NO_UNROLL
      for (int at = 0; at < end; at += kRowBytes) body(Place<1, true>{0, at, end});
    } else if (end == kFull) {
      body(Place<kPacks, false>{0, 0, kFull});  // no pack is tested against the end
    } else {
      PC_NO_UNROLL
      for (int at = 0; at < end; at += kTestedPacks * kRowBytes) {
        body(Place<kTestedPacks, false>{0, at, end});
      }
    }
  }

  PC_DEVICE static void weigh(Pack& pack, const Factor& weight) {
    Accumulators<Reducer> values;
    values.load(&pack, true, weight);
    values.store(&pack, true, Factor::of(1));
  }

  // Only an AVG whose ranks are no power of two divides. Inlined, this would be half of the kernel.
  PC_DEVICE_NOINLINE static Pack divided(Pack pack, float divisor) {
    Accumulators<Reducer> values;
    values.load(&pack, true, Factor::of(1));
    values.store(&pack, true, Factor::of(divisor));
    return pack;
  }

  const SwitchArgs& args_;
  int warp_;
  int warps_;
  int lane_bytes_;
};

}  // namespace pc::gpu
