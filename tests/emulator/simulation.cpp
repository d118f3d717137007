#include "simulation.h"

#include "scheduler/scheduler.h"

namespace pc::emulator {

std::string simulate(const Simulation& simulation) {
  const tsan::Unwatched unwatched;
  std::deque<Host> hosts;
  return Scheduler(simulation, Peers::kInside, hosts).run();
}

void launch(gpu::Kernel kernel, int blocks, int threads, const gpu::KernelArgs& args,
            const Start& start) {
  Scheduler& scheduler = Scheduler::current();
  if (blocks < 1 || threads < 1 || threads > gpu::kMaxThreads) {
    scheduler.fail("launches " + std::to_string(blocks) + " blocks of " + std::to_string(threads) +
                   " threads");
  }
  Host& host = *scheduler.thread().host;
  host.grid = {kernel, blocks, threads, &args, start};
  host.grid_start.release();
  scheduler.give_way(Reason::kLaunches);
  host.grid_end.acquire();
}

void sleep_ns(uint64_t ns) {
  Scheduler& scheduler = Scheduler::current();
  scheduler.thread().sleep_ns = ns;
  scheduler.give_way(Reason::kSleeps);
}

Stored stored() {
  const Host& host = *Scheduler::current().thread().host;
  return {host.stores, host.bulk_bytes, host.multicasts};
}

void await_stores(int host, uint64_t count) {
  Scheduler& scheduler = Scheduler::current();
  scheduler.thread().host->awaited = &scheduler.host(host);
  scheduler.thread().host->awaited_stores = count;
  scheduler.give_way(Reason::kAwaitsStores);
}

void pause(int host, uint64_t ns) {
  Scheduler& scheduler = Scheduler::current();
  scheduler.host(host).paused_until_ns = scheduler.now_ns() + ns;
}

void halt(int host) { Scheduler::current().host(host).halted = true; }

}  // namespace pc::emulator
