// Send and receive. To the channel, a lane's share of a message is a call in a group of two.
#include "channels/slot_channel.h"
#include "cuda/device/block_device.h"
#include "cuda/device/block_mover.h"
#include "cuda/message_args.h"

namespace pc::gpu {
namespace {

// A lane has one block, wherever that lies in the grid.
struct LaneDevice : BlockDevice<BlockMover<NoReducer>> {
  using BlockDevice::BlockDevice;
  PC_DEVICE static int block() { return 0; }
  // The host records messages.
  PC_DEVICE static void record_start(uint64_t) {}
  PC_DEVICE static void record_meeting(uint64_t) {}
};

struct PassOn {
  template <class Channel>
  PC_DEVICE static void run(Channel& channel, const Chunks& chunks) {
    PC_NO_UNROLL
    for (int64_t index = 0; !chunks[index].empty(); ++index) {
      channel.copy(chunks[index], kSender, RankSet::only(kReceiver));
    }
  }
};

struct LaneState {
  Links<kMaxGpuRanks> links;
  alignas(KernelArgs) std::byte call[sizeof(KernelArgs)];  // shared memory takes no constructor
};

// Fills in what the channel reads of a call that only copies.
PC_DEVICE void describe_call(const MessageArgs& args, const Parcel& parcel, KernelArgs& call) {
  const MessageArgs::Seat& seat = args.seats[block_index()];
  const ArenaLayout& layout = args.layout;
  const bool sends = is_outbound(seat.link);
  auto& group = call.group;
  group.rank = sends ? kSender : kReceiver;
  group.layout = layout.lane();
  group.timeout_ns = args.timeout_ns;
  group.control = args.controls + layout.end(seat.link, seat.lane);
  group.workspaces[sends ? kSender : kReceiver] =
      layout.workspace(args.arenas[args.rank], seat.link, seat.lane);
  group.workspaces[sends ? kReceiver : kSender] =
      layout.workspace(args.arenas[peer_of(seat.link)], link_of(args.rank, !sends), seat.lane);
  const bool has_detour = args.detours.has(peer_of(seat.link));
  group.detours = has_detour << (sends ? kReceiver : kSender);
  if (has_detour) group.own_on_host = layout.workspace(args.own_on_host, seat.link, seat.lane);

  const int64_t even = divide_up<int64_t>(larger<int64_t>(parcel.bytes, 1), seat.lanes);
  const int64_t share_bytes = round_up(even, kChunkAlignment);
  const Span share = Chunks({0, parcel.bytes}, share_bytes)[seat.lane];
  Job& job = call.job;
  job.signature = parcel.signature();
  job.plan = {0, 1, share_bytes, args.chunk_bytes};
  job.bytes = share.bytes;
  job.input = job.output = parcel.data + share.offset;
  job.ticket = args.ticket;
  job.weight = 1;
  job.weight_at = nullptr;
  job.uneven = job.offers = false;
}

PC_KERNEL(kMaxThreads)
void send_and_receive(PC_KERNEL_PARAMETER MessageArgs args) {
  await_earlier_kernels();
  LaneState& state = block_shared<LaneState>();
  KernelArgs& call = *reinterpret_cast<KernelArgs*>(state.call);
  const LaneDevice device(call, state.links);
  PC_NO_UNROLL
  for (int index = 0; index < args.parcel_count; ++index) {
    if (args.parcels[index].link != args.seats[block_index()].link) continue;
    if (thread_index() == 0) describe_call(args, args.parcels[index], call);
    device.any(false);
    Handshake<LaneDevice> handshake(device, call.group, call.job, call.parts, state.links);
    if (handshake.begin()) {
      SlotChannel<LaneDevice>::run<PassOn>(handshake);
      handshake.end();
    }
    device.any(false);
  }
}

}  // namespace

MessageKernel message_kernel() { return send_and_receive; }

}  // namespace pc::gpu
