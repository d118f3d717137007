// The driver functions that a look-up hands out: all that a file of the simulator defines.
#include <dlfcn.h>

#include "cuda/host/driver_library.h"
#include "machine.h"

namespace {

// cuda.h gives the present form of some functions a suffix.
void* find_function(const std::string& name, int version) {
  sim::require(version <= sim::driver_version(), "the driver is older than that");
  if (sim::driver_lacks(name)) return nullptr;
  // Only its first form is simulated.
  if (name == "cuMemcpyBatchAsync" && version >= 13000) return nullptr;
  void* const library = pc::gpu::open_driver_library();
  void* function = dlsym(library, (name + "_v2").c_str());
  if (!function) function = dlsym(library, name.c_str());
  dlclose(library);
  return function;
}

// CUDA does not promise that the runtime's look-up creates no context, so here it does. torch is
// spared that, since its look-ups are not under test.
cudaError_t look_up(const char* name, void** function, unsigned version,
                    cudaDriverEntryPointQueryResult* result) {
  return sim::runtime_call("cudaGetDriverEntryPoint", [&] {
    if (!sim::kPreloaded) sim::current_context();
    *function = find_function(name, version);
    if (result) {
      *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    }
  });
}

}  // namespace

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* result) {
  return sim::driver_call("cuGetProcAddress", [&] {
    sim::require(flags <= CU_GET_PROC_ADDRESS_LEGACY_STREAM, "the flags are not simulated");
    *function = find_function(name, version);
    if (result) {
      *result = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    }
  });
}

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  return look_up(name, function, version, result);
}
#else
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long,
                                    cudaDriverEntryPointQueryResult* result) {
  return look_up(name, function, 0, result);
}
#endif

// For a function of the runtime that has no simulation.
SIM_EXPORT int simRefuse(const char* name) {
  return sim::runtime_call(
      name, [&] { sim::refuse(cudaErrorNotSupported, name + std::string(" is not simulated")); });
}

// The driver's private functions. NVRTC asks for them, and crashes if this one is missing too.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }
