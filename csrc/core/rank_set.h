#pragma once

#include "core/portable.h"

namespace pc {

constexpr int kMaxRanks = 64;
// In place of a number of ranks that is known at compile time.
constexpr int kAnyRanks = 0;

// A set of group ranks.
struct RankSet {
  uint64_t bits = 0;

  PC_INLINE static RankSet only(int rank) { return {uint64_t{1} << rank}; }
  // The ranks 0 to count - 1.
  PC_INLINE static RankSet first(int count) {
    return {count >= kMaxRanks ? ~uint64_t{0} : (uint64_t{1} << count) - 1};
  }

  PC_INLINE bool empty() const { return bits == 0; }
  PC_INLINE bool has(int rank) const { return (bits >> rank) & 1; }
  PC_INLINE RankSet operator|(RankSet other) const { return {bits | other.bits}; }
  PC_INLINE RankSet operator&(RankSet other) const { return {bits & other.bits}; }
  PC_INLINE RankSet without(int rank) const { return {bits & ~only(rank).bits}; }

  // The set must not be empty.
  PC_INLINE int lowest() const {
#ifdef __CUDA_ARCH__
    return __ffsll(static_cast<long long>(bits)) - 1;
#else
    return __builtin_ctzll(bits);
#endif
  }

  PC_INLINE int pop_lowest() {
    const int rank = lowest();
    bits &= bits - 1;
    return rank;
  }
};

}  // namespace pc
