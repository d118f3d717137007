// All ranks' memory and kernel arguments, made as CudaCommunicator makes them.
#pragma once

#include <deque>

#include "cuda/kernel_args.h"
#include "driver/guarded.h"
#include "driver/script.h"

namespace pc::driver {

class Group {
 public:
  static constexpr const char* kOnHost = "host workspace";

  explicit Group(const Script& script);
  ~Group();

  const Layout& layout() const { return layout_; }
  std::byte* workspace(int rank) const { return views_[rank].own(); }
  std::byte* host_workspace(int rank) const { return views_[rank].own_on_host; }
  const gpu::MulticastView& multicast(int rank) const { return multicasts_[rank]; }
  Control& control(int rank) const { return *views_[rank].control; }
  const Guarded& buffer(int64_t index) const { return memory_.at(3 * views_.size() + index); }
  const std::deque<Guarded>& memory() const { return memory_; }
  const std::vector<gpu::KernelArgs>& calls() const { return calls_; }
  const Fused& fused(int64_t call) const { return fused_.at(call); }

  std::string name_of(const void* address) const;

 private:
  void add_switch();
  void add_detours(const std::vector<std::pair<int, int>>& pairs);
  gpu::KernelArgs prepare(const CallSpec& spec);
  Fused prepare_fusion(const CallSpec& spec);
  std::vector<Buffer> find(const SideSpec& side) const;
  void age(std::byte* workspace) const;
  std::string name_in_workspace(std::byte* workspace, const void* address) const;

  Shape shape_;
  Layout layout_;
  const bool has_words_;
  int64_t heap_bytes_ = 0;
  // The workspaces, controls and stagings, then the script's buffers, then any host workspaces.
  std::deque<Guarded> memory_;
  std::deque<Guarded> heaps_;
  std::deque<Guarded> multicast_addresses_;
  std::vector<gpu::MulticastView> multicasts_;
  std::vector<gpu::GpuGroup> views_;
  std::vector<gpu::KernelArgs> calls_;
  std::vector<Fused> fused_;  // for each call
  std::deque<std::vector<Segment>> segments_;
};

}  // namespace pc::driver
