#include "emulator.h"

#include "scheduler/scheduler.h"

namespace pc::emulator {

std::string run_grid(gpu::Kernel kernel, int blocks, int threads, const gpu::KernelArgs& args,
                     uint64_t seed, const Start& start) {
  // Mapping new stacks would take longer than most grids run.
  thread_local std::deque<Host> hosts;
  Simulation simulation;
  simulation.seed = seed;
  simulation.hosts = {[&] { launch(kernel, blocks, threads, args, start); }};
  std::string report = Scheduler(simulation, Peers::kOutside, hosts).run();
  if (!report.empty()) hosts.clear();
  return report;
}

}  // namespace pc::emulator
