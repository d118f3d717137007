#pragma once

#include "core/portable.h"

namespace pc::gpu {

// Enough for the results of a two-shot all-reduce of 512 KiB, in even calls and in odd ones.
constexpr int64_t kMulticastPacketBytes = 2 * kMiB;

// The memory that the switch reaches. A multicast address stands for the same offset on every rank.
struct MulticastView {
  std::byte* staging = nullptr;  // this rank's own copy, zeros at first
  std::byte* staging_multicast = nullptr;
  int64_t staging_bytes = 0;
  std::byte* heap_multicast = nullptr;  // null unless all of every rank's heap is bound to it
  // Where the packets of small calls arrive: see cuda/device/word_channel.h.
  std::byte* packets = nullptr;
  std::byte* packets_multicast = nullptr;
  int64_t packet_bytes = 0;

  // Of memory that is bound to the switch, of which packets take the last `packet_bytes`.
  static MulticastView of(std::byte* own, std::byte* multicast, int64_t bytes,
                          int64_t packet_bytes) {
    const int64_t staged = bytes - packet_bytes;
    return {own, multicast, staged, nullptr, own + staged, multicast + staged, packet_bytes};
  }
};

}  // namespace pc::gpu
