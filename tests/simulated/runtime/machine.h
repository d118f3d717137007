// The GPUs and their links, this process's view of them, and its contexts.
#pragma once

#include <memory>
#include <set>
#include <vector>

#include "calls.h"

namespace sim {

// A *GPU* is a number that all processes share. A *device* is one process's index for a GPU.
struct Gpu {
  int capability;
  int sms;
  bool shares_by_descriptor;
  bool has_stream_words = true;
  bool is_on_the_switch = false;
  bool runs_old_ptx = false;  // its kernels were made from compute_80's, whatever its capability
};

enum class Link { kWorks, kAbsent, kDropsWrites, kMisplacesData, kDropsPackets };
enum class Sharing { kDescriptor, kLegacy };

// Only primary contexts exist.
struct Context {
  int gpu;
  std::set<int> enabled_peers;
  std::set<const void*> loaded_kernels;
  std::shared_ptr<struct Stream> legacy_stream;
  cudaError_t sticky_error = cudaSuccess;
};

int driver_version();
bool driver_lacks(const std::string& function);
void initialize_driver();
// CUDA does not work in the child of a process that has used it.
void note_fork();

const Gpu& facts_of(int gpu);
bool has_a_switch();
int gpu_of(int device);
// -1 if this process does not see the GPU.
int device_of(int gpu);
bool can_reach(int from_gpu, int to_gpu);
Link link_between(int from_gpu, int to_gpu, Sharing sharing);
// A directory that the machine's processes share.
const std::string& machine_directory();

Context& primary_context(int gpu);
bool has_context(int gpu);
// Like the runtime, creates one on device 0 if the thread has none.
Context& current_context();

}  // namespace sim
