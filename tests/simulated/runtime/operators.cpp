#include "operators.h"

#include "launch.h"

using namespace sim;

cudaError_t simLaunchOperator(const void* kernel, const Footprint& footprint,
                              const std::function<std::string()>& run, cudaStream_t handle) {
  return runtime_call("cudaLaunchKernel", [&] {
    const auto stream = stream_of_this_context(handle);
    Work work;
    work.is_a_kernel = true;
    work.footprint.name = footprint.name;
    for (const Access& access : footprint.accesses) use(work, access, "a tensor");
    work.run = [run, &context = stream->context](auto& lock) {
      lock.unlock();
      const std::string error = run();
      lock.lock();
      if (error.empty()) return;
      record_violation(error);
      context.sticky_error = cudaErrorAssert;
    };
    if (kernel && std::getenv("SIMULATED_LAZY_LOADING")) load(kernel);
    await_room(*stream);
    submit(*stream, std::move(work));
  });
}

// For a kernel that has been loaded beforehand, and that a function in Python stands in for.
SIM_EXPORT cudaError_t simLaunchFunction(const char* name, bool (*succeeds)(),
                                         const Access* accesses, int count, cudaStream_t handle) {
  const Footprint footprint{name, {accesses, accesses + count}};
  const auto run = [succeeds, error = footprint.name + " failed"] {
    return succeeds() ? std::string() : error;
  };
  return simLaunchOperator(nullptr, footprint, run, handle);
}
