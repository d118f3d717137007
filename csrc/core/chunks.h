// How a tensor is cut up. Each block of a call owns one contiguous *share* of the tensor. A *chunk*
// is the part of a share that one slot holds. A *round* is one chunk for each rank.
#pragma once

#include "core/portable.h"

namespace pc {

// Shares and chunks start on multiples of this: a whole number of any element, and of cache lines.
constexpr int64_t kChunkAlignment = 128;

// A range of a tensor. Only the last one may have a length that is not aligned.
struct Span {
  int64_t offset = 0;
  int64_t bytes = 0;

  PC_INLINE bool empty() const { return bytes == 0; }
};

class Chunks {
 public:
  PC_INLINE Chunks(Span whole, int64_t chunk_bytes) : whole_(whole), chunk_bytes_(chunk_bytes) {}

  PC_INLINE int64_t count() const { return count_of(chunk_bytes_); }
  PC_INLINE int64_t chunk_bytes() const { return chunk_bytes_; }

  // Empty before the first and after the last, so that a pipeline fills and drains by itself.
  PC_INLINE Span operator[](int64_t index) const { return part(index, chunk_bytes_); }

  PC_INLINE int64_t rounds(int ranks) const { return count_of(chunk_bytes_ * ranks); }

  PC_INLINE Span span_of(int64_t round, int ranks) const {
    return part(round, chunk_bytes_ * ranks);
  }

  // The chunks of one round, indexed by rank. The last round has smaller chunks, so that it too is
  // spread over the ranks. Empty outside the rounds, as above.
  PC_INLINE Chunks round(int64_t index, int ranks) const {
    const Span span = span_of(index, ranks);
    // A GPU divides slowly, so this multiplies by what is the same in every round. That is exact,
    // since a round has far fewer than 2^31 / ranks lines.
    const uint32_t inverse = divide_up(1u << 31, static_cast<uint32_t>(ranks));
    const uint32_t lines = divide_up<uint32_t>(static_cast<uint32_t>(span.bytes), kChunkAlignment);
    const auto even = static_cast<uint32_t>(uint64_t{lines + ranks - 1} * inverse >> 31);
    return {span, larger(even, 1u) * uint32_t{kChunkAlignment}};
  }

 private:
  // Only a long call has time for a division.
  PC_INLINE int64_t count_of(int64_t part_bytes) const {
    return whole_.bytes <= part_bytes ? whole_.bytes > 0 : divide_up(whole_.bytes, part_bytes);
  }

  PC_INLINE Span part(int64_t index, int64_t part_bytes) const {
    const int64_t start = index * part_bytes;
    if (index < 0 || start >= whole_.bytes) return {};
    return {whole_.offset + start, smaller(part_bytes, whole_.bytes - start)};
  }

  Span whole_;
  int64_t chunk_bytes_;
};

}  // namespace pc
