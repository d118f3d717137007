#include "registered_kernels.h"

#include <cxxabi.h>
#include <dlfcn.h>

#include <chrono>
#include <cstring>
#include <set>
#include <unordered_map>

#include "cuda/copy_engine/kernels.h"
#include "cuda/message_args.h"
#include "launch.h"

using namespace sim;

namespace {

using Names = std::unordered_map<const void*, const char*>;

// Our own kernels are not registered. These are the ones that have been launched.
struct Launched : std::set<const void*> {};

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

thread_local std::vector<Configuration> configurations;

std::string demangled(const char* name) {
  const std::unique_ptr<char, void (*)(void*)> text(
      abi::__cxa_demangle(name, nullptr, nullptr, nullptr), std::free);
  return text ? text.get() : name;
}

const void* library_of(const void* address) {
  Dl_info info;
  return dladdr(address, &info) ? info.dli_fbase : nullptr;
}

Work sleeping(int64_t cycles) {
  Work work;
  work.is_a_kernel = true;
  work.run = [cycles](auto& lock) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(cycles / (kClockKhz / 1000)));
    lock.lock();
  };
  return work;
}

}  // namespace

bool sim::launch_if_registered(const void* kernel, void** parameters, Stream& stream) {
  const auto found = forever<Names>().find(kernel);
  if (found == forever<Names>().end()) {
    forever<Launched>().insert(kernel);
    return false;
  }
  const std::string name = demangled(found->second);
  if (name.rfind("at::cuda::", 0) != 0 || name.find("::spin_kernel(") == std::string::npos) {
    refuse(cudaErrorNotSupported, "the machine code of " + name + " cannot run");
  }
  submit(stream, sleeping(*static_cast<const int64_t*>(parameters[0])));
  return true;
}

// How many of our kernels this process has launched, and how many it could have. Set-up loads all
// that the GPU can run, except that those of messages and of the copy engine wait for a first call.
SIM_EXPORT cudaError_t simCountKernels(int* launched, int* all) {
  return runtime_call("simCountKernels", [&] {
    const auto* ours = reinterpret_cast<const void*>(pc::gpu::batch_kernel());
    std::set<const void*> kernels;
    pc::gpu::visit_message_kernels(
        [&](auto kernel) { kernels.insert(reinterpret_cast<const void*>(kernel)); });
    // torch's operators are loaded too.
    for (const void* kernel : current_context().loaded_kernels) {
      if (library_of(kernel) == library_of(ours)) kernels.insert(kernel);
    }
    for (const pc::gpu::EngineKernel kernel : pc::gpu::engine_kernels()) {
      kernels.insert(reinterpret_cast<const void*>(kernel));
    }
    *launched = static_cast<int>(forever<Launched>().size());
    *all = static_cast<int>(kernels.size());
  });
}

// What nvcc's generated code calls when a library is loaded, and for a launch with <<< >>>.

SIM_EXPORT void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

SIM_EXPORT void __cudaRegisterFatBinaryEnd(void**) {}
SIM_EXPORT void __cudaUnregisterFatBinary(void**) {}
SIM_EXPORT void __cudaRegisterVar() {}

SIM_EXPORT void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  const auto lock = lock_all();
  forever<Names>()[kernel] = name;
}

SIM_EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                                cudaStream_t stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
  return 0;
}

SIM_EXPORT cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                                  cudaStream_t* stream) {
  const Configuration last = configurations.back();
  configurations.pop_back();
  std::tie(*grid, *block, *shared_bytes, *stream) =
      std::tie(last.grid, last.block, last.shared_bytes, last.stream);
  return cudaSuccess;
}

SIM_EXPORT cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

SIM_EXPORT cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block,
                                          void** parameters, size_t shared_bytes,
                                          cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, parameters, shared_bytes, stream);
}
