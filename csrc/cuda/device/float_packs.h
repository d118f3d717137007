// A thread's packs of a tensor of floats, and their elements as float32.
#pragma once

#include "cuda/device/accumulators.h"

namespace pc::gpu {

// The packs at `at`, `at + stride` and so on, of `end` bytes at any address. What lies beyond the
// end is read as zero, and not written. Which elements a thread gets never depends on alignment.
struct StridedPacks {
  int at;
  int stride;
  int end;

  template <int kCount>
  PC_DEVICE void load(const std::byte* data, Pack (&packs)[kCount]) const {
    const DenseTensor tensor{data, nullptr};
    if (!are_whole(tensor)) return load_ragged(data, packs);
    PC_UNROLL
    for (Pack& pack : packs) pack = {};
    each_whole(packs, [&](Pack& pack, int offset) { pack = tensor.load(offset); });
  }

  template <int kCount>
  PC_DEVICE void store(std::byte* data, Pack (&packs)[kCount]) const {
    const DenseTensor tensor{nullptr, data};
    if (!are_whole(tensor)) return store_ragged(data, packs);
    each_whole(packs, [&](Pack& pack, int offset) { tensor.store(offset, pack); });
  }

  template <int kCount>
  PC_DEVICE void load_ragged(const std::byte* data, Pack (&packs)[kCount]) const {
    PC_UNROLL
    for (Pack& pack : packs) pack = {};
    each_ragged(packs, [&](Pack& pack, int offset, int bytes) {
      pack = DenseTensor{data, nullptr}.load_ragged(offset, bytes);
    });
  }

  template <int kCount>
  PC_DEVICE void store_ragged(std::byte* data, Pack (&packs)[kCount]) const {
    each_ragged(packs, [&](Pack& pack, int offset, int bytes) {
      DenseTensor{nullptr, data}.store_ragged(offset, bytes, pack);
    });
  }

 private:
  PC_DEVICE bool are_whole(const DenseTensor& tensor) const {
    return tensor.has_aligned_packs() && end % kPackBytes == 0;
  }

  template <int kCount, class Body>
  PC_DEVICE void each_whole(Pack (&packs)[kCount], Body body) const {
    PC_UNROLL
    for (int pack = 0; pack < kCount; ++pack) {
      if (at + pack * stride < end) body(packs[pack], at + pack * stride);
    }
  }

  // Unrolled, this would be most of a kernel. Registers cannot be indexed, so the packs rotate.
  template <int kCount, class Body>
  PC_DEVICE void each_ragged(Pack (&packs)[kCount], Body body) const {
    PC_NO_UNROLL
    for (int offset = at; offset < at + kCount * stride; offset += stride) {
      Pack first = packs[0];
      if (offset < end) body(first, offset, smaller(end - offset, int{kPackBytes}));
      PC_UNROLL
      for (int pack = 0; pack < kCount; ++pack) {
        packs[pack] = pack + 1 < kCount ? packs[(pack + 1) % kCount] : first;
      }
    }
  }
};

// `Sum` is the reducer that adds the dtype.
template <class Sum>
struct FloatPacks {
  static constexpr int kLanes = Accumulators<Sum>::kLanes;

  // Rounds each sum to the dtype.
  PC_DEVICE static Pack add(Pack pack, const Pack& other) {
    PC_UNROLL
    for (int index = 0; index < 4; ++index) {
      uint32_t& word = pack.words[index];
      if constexpr (std::is_void_v<typename Sum::Format>) {
        word = bit_cast<uint32_t>(bit_cast<float>(word) + bit_cast<float>(other.words[index]));
      } else {
        word = add_pairs<typename Sum::Format>(word, other.words[index]);
      }
    }
    return pack;
  }

  template <int kCount>
  PC_DEVICE static void widen(const Pack (&packs)[kCount], float* values) {
    PC_UNROLL
    for (int pack = 0; pack < kCount; ++pack) {
      Accumulators<Sum> lanes;
      lanes.load(&packs[pack], /*are_elements=*/false, {});
      PC_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        values[pack * kLanes + lane] = static_cast<float>(lanes[lane]);
      }
    }
  }

  template <int kCount>
  PC_DEVICE static void narrow(const float* values, Pack (&packs)[kCount]) {
    PC_UNROLL
    for (int pack = 0; pack < kCount; ++pack) {
      Accumulators<Sum> lanes;
      PC_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = values[pack * kLanes + lane];
      lanes.store(&packs[pack], /*finished=*/false, {});
    }
  }
};

}  // namespace pc::gpu
