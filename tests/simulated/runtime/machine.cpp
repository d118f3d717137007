#include "machine.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <sstream>
#include <tuple>
#include <utility>

namespace sim {
namespace {

struct Machine {
  std::string directory;
  int driver_version = CUDART_VERSION;
  std::set<std::string> lacking_functions;
  bool is_initialized = false;
  bool is_in_a_forked_child = false;
  std::vector<Gpu> gpus;
  std::vector<int> visible;
  std::map<std::tuple<int, int, Sharing>, Link> links;
  std::map<int, Context> contexts;  // by GPU
};

Machine& machine() { return forever<Machine>(); }

thread_local Context* current = nullptr;

// Like the driver, takes the list of indices up to its first invalid entry.
std::vector<int> visible_among(int gpus) {
  std::vector<int> visible;
  if (const char* list = std::getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream entries(list);
    for (int gpu; entries >> gpu && gpu >= 0 && gpu < gpus; entries.ignore()) {
      visible.push_back(gpu);
    }
  } else {
    for (int gpu = 0; gpu < gpus; ++gpu) visible.push_back(gpu);
  }
  return visible;
}

// The machine that scripts/simulate.sh has described: sm_90 GPUs, on a switch if there are several.
void read_environment() {
  const char* directory = std::getenv("SIMULATED_DIRECTORY");
  const char* gpus = std::getenv("SIMULATED_GPUS");
  const char* sms = std::getenv("SIMULATED_SMS");
  if (!directory || !gpus || !sms) return;
  const int count = std::atoi(gpus);
  machine().directory = directory;
  machine().gpus.assign(count, {90, std::atoi(sms), true, true, count > 1});
  machine().visible = visible_among(count);
}

}  // namespace

Context& primary_context(int gpu) {
  Context& context = machine().contexts[gpu];
  context.gpu = gpu;
  return context;
}

bool has_context(int gpu) { return machine().contexts.count(gpu); }

void note_fork() { machine().is_in_a_forked_child = kPreloaded && machine().is_initialized; }

// A runtime works with any driver of its own major version or a later one.
void initialize_driver() {
  if (machine().is_in_a_forked_child) fail(cudaErrorInitializationError);
  if (!std::exchange(machine().is_initialized, true) && kPreloaded) read_environment();
  if (machine().driver_version / 1000 < CUDART_VERSION / 1000) fail(cudaErrorInsufficientDriver);
  if (machine().visible.empty()) fail(cudaErrorNoDevice);
}

int driver_version() { return machine().driver_version; }

bool driver_lacks(const std::string& function) {
  return machine().lacking_functions.count(function);
}

const Gpu& facts_of(int gpu) { return machine().gpus.at(gpu); }

bool has_a_switch() {
  const auto& gpus = machine().gpus;
  return std::any_of(gpus.begin(), gpus.end(), [](const Gpu& gpu) { return gpu.is_on_the_switch; });
}

int device_of(int gpu) {
  const auto& visible = machine().visible;
  const auto found = std::find(visible.begin(), visible.end(), gpu);
  return found == visible.end() ? -1 : static_cast<int>(found - visible.begin());
}

int gpu_of(int device) {
  require(device >= 0 && device < static_cast<int>(machine().visible.size()), "no such device",
          cudaErrorInvalidDevice);
  return machine().visible[device];
}

bool can_reach(int from_gpu, int to_gpu) {
  return link_between(from_gpu, to_gpu, Sharing::kLegacy) != Link::kAbsent;
}

Link link_between(int from_gpu, int to_gpu, Sharing sharing) {
  const auto found = machine().links.find({from_gpu, to_gpu, sharing});
  return found == machine().links.end() ? Link::kWorks : found->second;
}

const std::string& machine_directory() { return machine().directory; }

Context& current_context() {
  if (!current) current = &primary_context(gpu_of(0));
  if (current->sticky_error != cudaSuccess) fail(current->sticky_error);
  return *current;
}

}  // namespace sim

using namespace sim;

cudaError_t cudaDriverGetVersion(int* version) {
  const auto lock = lock_all();
  *version = machine().driver_version;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

CUresult cuInit(unsigned) { return driver_call("cuInit", initialize_driver); }

cudaError_t cudaGetDeviceCount(int* count) {
  return runtime_call("cudaGetDeviceCount",
                      [&] { *count = static_cast<int>(machine().visible.size()); });
}

cudaError_t cudaSetDevice(int device) {
  return runtime_call("cudaSetDevice", [&] { current = &primary_context(gpu_of(device)); });
}

cudaError_t cudaGetDevice(int* device) {
  return runtime_call("cudaGetDevice", [&] { *device = current ? device_of(current->gpu) : 0; });
}

// A device is not its own peer.
cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return runtime_call("cudaDeviceCanAccessPeer",
                      [&] { *can = can_reach(gpu_of(device), gpu_of(peer)) && device != peer; });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return runtime_call("cudaDeviceEnablePeerAccess", [&] {
    Context& context = current_context();
    require(flags == 0, "flags must be 0");
    require(gpu_of(peer) != context.gpu, "a device is not its own peer", cudaErrorInvalidDevice);
    if (!can_reach(context.gpu, gpu_of(peer))) fail(cudaErrorPeerAccessUnsupported);
    primary_context(gpu_of(peer));
    if (!context.enabled_peers.insert(gpu_of(peer)).second) fail(cudaErrorPeerAccessAlreadyEnabled);
  });
}

CUresult cuDeviceGet(CUdevice* handle, int device) {
  return driver_call("cuDeviceGet", [&] {
    gpu_of(device);
    *handle = device;
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return driver_call("cuDevicePrimaryCtxGetState", [&] {
    *flags = 0;
    *active = has_context(gpu_of(device));
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return driver_call("cuDevicePrimaryCtxRetain", [&] {
    *context = reinterpret_cast<CUcontext>(&primary_context(gpu_of(device)));
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return driver_call("cuCtxGetCurrent", [&] { *context = reinterpret_cast<CUcontext>(current); });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return driver_call("cuCtxSetCurrent", [&] {
    Context* context = reinterpret_cast<Context*>(handle);
    bool known = !context;
    for (const auto& [gpu, existing] : machine().contexts) known |= &existing == context;
    require(known, "no such context", cudaErrorDeviceUninitialized);
    current = context;
  });
}

// These describe the machine, before any other call. Every process must give the same GPUs.

SIM_EXPORT void simSetMachine(const char* directory, int driver_version) {
  machine().directory = directory;
  machine().driver_version = driver_version;
}

SIM_EXPORT void simAddGpu(int capability, int sms, int shares_by_descriptor) {
  machine().gpus.push_back({capability, sms, shares_by_descriptor != 0});
}

SIM_EXPORT void simDenyStreamWords() { machine().gpus.back().has_stream_words = false; }

SIM_EXPORT void simRunOldPtx() { machine().gpus.back().runs_old_ptx = true; }

SIM_EXPORT void simDenyFunction(const char* name) { machine().lacking_functions.insert(name); }

// A bit for each GPU; none at first.
SIM_EXPORT void simPutOnTheSwitch(uint64_t gpus) {
  const auto lock = lock_all();
  for (size_t gpu = 0; gpu < machine().gpus.size(); ++gpu) {
    machine().gpus[gpu].is_on_the_switch = gpus >> gpu & 1;
  }
}

SIM_EXPORT void simShowGpu(int gpu) { machine().visible.push_back(gpu); }

SIM_EXPORT void simSetLink(int from_gpu, int to_gpu, Sharing sharing, Link link) {
  machine().links[{from_gpu, to_gpu, sharing}] = link;
}

SIM_EXPORT int simToolkitVersion() { return CUDART_VERSION; }

// One line for each GPU on which this process has a context.
SIM_EXPORT const char* simContexts() {
  const auto lock = lock_all();
  std::string text;
  for (const auto& [gpu, context] : machine().contexts) text += std::to_string(gpu) + "\n";
  return hand_over(text);
}

// The GPU of the thread's current context, or -1.
SIM_EXPORT int simCurrentGpu() { return current ? current->gpu : -1; }
