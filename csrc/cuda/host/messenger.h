// One rank's sends and receives on a GPU.
#pragma once

#include <array>

#include "core/communicator.h"
#include "cuda/host/endpoint.h"
#include "cuda/host/rehearsal.h"
#include "cuda/message_args.h"

namespace pc::gpu {

// Set-up is allocate(), and then attach() for a peer, this rank included, before the first message
// with it. Both may wait for every kernel on the GPU.
class CudaMessenger final : public Endpoint {
 public:
  using Batch = std::vector<std::pair<Message, std::byte*>>;
  // An asynchronous launch, which has a ticket, is timed only once the program waits for it or for
  // a launch behind it. This holds, for each link, the last ticket that some launch depends on.
  using Tickets = std::array<uint64_t, kMaxGpuRanks * kEnds>;

  CudaMessenger(const GroupOptions& options, int device, IpcKind ipc, int threads_hint);

  // `sockets` is indexed by rank, with -1 for this one, and must last until detach().
  Status allocate(std::vector<int> sockets);
  // Both ranks must give the same number of lanes, which is clamped to what the arena has.
  Status attach(int peer, int lanes, IpcKind ipc, int fd, const std::string& legacy_handle);
  Status attach(int peer, int lanes, const CudaMessenger& in_this_process);
  Status attach_on_host(int peer, int lanes, int fd);

  // Queues one kernel on `stream`. Fills in `tickets` unless it is timed at once.
  Status run(const Batch& batch, runtime::Stream stream, std::optional<Tickets>& tickets);
  // In place of set-up and run(): says what run() would launch for one message. Needs no GPU.
  Rehearsal rehearse(const MadeUpGroup& made_up, const Message& message, std::byte* data,
                     int lanes);
  void start_timing(const Tickets& tickets);
  // Between a call with true and one with false all launches are timed, since the host may then be
  // waiting for the whole GPU.
  void time_all(bool begins);
  void set_timeout(uint64_t timeout_ns);
  std::optional<MessageFault> fault() const;
  // A wait that has gone on since this was last asked.
  std::optional<MessageWait> take_wait();
  // Before the first message.
  void record_to(Recorder recorder);
  void abort() override;

 private:
  Status open_links(int peer, int lanes);
  Status launch(MessageArgs& args, runtime::Stream stream, std::optional<Tickets>& tickets);
  Tickets note_dependencies(const MessageArgs& args);
  void show_timing();  // needs `control_mutex_` held
  void note_wait_for(int link) override { start_timing(on_link_[link]); }
  bool is_failing() const override { return fault().has_value(); }
  void forget_resources() override;

  const int threads_;
  MessageArgs blank_;             // all but the messages
  int lanes_[kMaxGpuRanks] = {};  // 0 until a peer is attached
  // Those of each link's last launch, and of the last on the stream that all batches share.
  Tickets on_link_[kMaxGpuRanks * kEnds] = {}, of_batches_ = {};
  // `control_mutex_` guards these three.
  Tickets awaited_ = {};
  int timing_all_ = 0;
  uint64_t timeout_ns_;
  Recorder recorder_;
  Status lost_track_;  // why an event could not follow a launch
};

}  // namespace pc::gpu
