// Which bytes go where in each step of a call. The two ends of a link count its steps alike.
#pragma once

#include "cuda/kernel_args.h"

namespace pc::gpu {

struct EngineStep {
  // By peer: what is pushed to it, and where its chunk goes. A chunk that is added has no address.
  Buffer outbound[kMaxGpuRanks];
  Buffer inbound[kMaxGpuRanks];
  // The rank's own chunk, which is added to the others, or else copied.
  const std::byte* input = nullptr;
  Buffer output;
  bool adds = false;
  // The first step of a round makes a result, and the second pushes it.
  int64_t round = 0;
  bool makes_result = false;
  bool pushes_result = false;
};

// With parts, a step moves one chunk of each. An all-reduce or a broadcast goes in rounds of two
// steps: each rank first gets its chunk of the round, and then gives it to all. The next round's
// first step comes between those, so that the links work while the SMs do.
class Schedule {
 public:
  Schedule(const KernelArgs& args, int64_t chunk_bytes)
      : args_(args),
        job_(args.job),
        self_(args.group.rank),
        size_(args.group.size()),
        chunk_bytes_(chunk_bytes) {}

  int64_t steps() const {
    if (!has_parts(job_.pattern)) return 2 * cut(job_.bytes).rounds(owners());
    int64_t longest = 0;
    for (int end = 0; end < size_ * kEnds; ++end) longest = larger(longest, args_.parts[end].bytes);
    return cut(longest).count();
  }

  EngineStep operator[](int64_t index) const {
    if (has_parts(job_.pattern)) return of_parts(index);
    if (index == 0) return first_of_round(0);
    if (index == steps() - 1) return second_of_round(index / 2);
    return index % 2 == 1 ? first_of_round(index / 2 + 1) : second_of_round(index / 2 - 1);
  }

 private:
  Chunks cut(int64_t bytes) const { return {{0, bytes}, chunk_bytes_}; }
  static Buffer within(const std::byte* data, Span span) {
    return {const_cast<std::byte*>(data) + span.offset, span.bytes};
  }

  // The root of a broadcast owns no chunk.
  bool is_root(int rank) const { return job_.pattern == Pattern::kBroadcast && rank == job_.root; }
  int owners() const { return is_root(job_.root) ? size_ - 1 : size_; }
  Span chunk_of(int rank, int64_t round) const {
    if (is_root(rank)) return {};
    const int owner = is_root(job_.root) && rank > job_.root ? rank - 1 : rank;
    return cut(job_.bytes).round(round, RankDivisor(owners()))[owner];
  }

  template <class Visit>
  void for_peers(Visit visit) const {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != self_) visit(peer);
    }
  }

  void take_own(Span span, EngineStep& step) const {
    step.input = job_.input + span.offset;
    step.output = within(job_.output, span);
    step.adds = reduces(job_.pattern);
    if (step.adds) for_peers([&](int peer) { step.inbound[peer] = {nullptr, span.bytes}; });
  }

  EngineStep of_parts(int64_t index) const {
    const auto chunk = [&](int peer, End end) {
      const Part& part = args_.parts[peer * kEnds + end];
      return within(part.data, cut(part.bytes)[index]);
    };
    EngineStep step;
    for_peers([&](int peer) {
      step.outbound[peer] = chunk(peer, kOutbound);
      step.inbound[peer] = chunk(peer, kInbound);
    });
    take_own(cut(job_.bytes)[index], step);
    return step;
  }

  EngineStep first_of_round(int64_t round) const {
    EngineStep step;
    step.round = round;
    step.makes_result = true;
    if (reduces(job_.pattern) || is_root(self_)) {
      for_peers([&](int peer) { step.outbound[peer] = within(job_.input, chunk_of(peer, round)); });
    }
    if (reduces(job_.pattern)) {
      take_own(chunk_of(self_, round), step);
    } else {
      step.inbound[job_.root] = within(job_.output, chunk_of(self_, round));
    }
    return step;
  }

  EngineStep second_of_round(int64_t round) const {
    EngineStep step;
    step.round = round;
    step.pushes_result = true;
    for_peers([&](int peer) {
      if (is_root(self_) || is_root(peer)) return;
      step.outbound[peer] = within(job_.output, chunk_of(self_, round));
      step.inbound[peer] = within(job_.output, chunk_of(peer, round));
    });
    return step;
  }

  const KernelArgs& args_;
  const Job& job_;
  const int self_, size_;
  const int64_t chunk_bytes_;
};

}  // namespace pc::gpu
