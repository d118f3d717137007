#pragma once

#include "core/plan.h"

namespace pc {

// Takes items 0 to count - 1 through the stages, each a tick after the one before. With packets
// there is one item, which may be empty, and so no loop.
template <Protocol kProtocol, class... Stages>
PC_DEVICE void pipeline(int64_t count, Stages... stages) {
  if constexpr (kProtocol == Protocol::kPacket) {
    (stages(0), ...);
  } else {
    // Bit n says whether stage n has an item in this tick.
    constexpr uint32_t kAll = (1 << sizeof...(Stages)) - 1;
    uint32_t busy = 0;
    PC_NO_UNROLL
    for (int64_t tick = 0; (busy = (busy << 1 | (tick < count)) & kAll) != 0; ++tick) {
      int lag = 0;
      ((busy >> lag & 1 ? stages(tick - lag) : void(), ++lag), ...);
    }
  }
}

}  // namespace pc
