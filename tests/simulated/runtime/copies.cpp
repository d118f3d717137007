// Copies, a stream's waits for words and writes of them, and the host memory that those use.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "launch.h"
#include "mappings.h"

using namespace sim;

namespace {

// By the host's address. The device's is another, as it may be.
using Registered = std::map<void*, std::shared_ptr<Mapping>>;

const std::shared_ptr<Mapping>& find_registered(void* data) {
  const auto found = forever<Registered>().find(data);
  require(found != forever<Registered>().end(), "the memory is not registered",
          cudaErrorHostMemoryNotRegistered);
  return found->second;
}

uint64_t* use_word(Work& work, CUdeviceptr address) {
  require(facts_of(current_context().gpu).has_stream_words, "the GPU has no such operations",
          cudaErrorNotSupported);
  require(address % sizeof(uint64_t) == 0, "the word is not aligned");
  auto* word = reinterpret_cast<uint64_t*>(address);
  use(work, word, sizeof(*word), "the word");
  return word;
}

// Nothing ends a wait but its word.
Work waiting(const CUstreamBatchMemOpParams& operation) {
  const auto& wait = operation.waitValue;
  require(
      wait.operation == CU_STREAM_MEM_OP_WAIT_VALUE_64 && wait.flags == CU_STREAM_WAIT_VALUE_GEQ,
      "the operation is not simulated");
  Work work = a_wait();
  work.will_end = [word = use_word(work, wait.address), value = wait.value64] {
    return static_cast<int64_t>(__atomic_load_n(word, __ATOMIC_ACQUIRE) - value) >= 0;
  };
  work.run = [is_over = work.will_end](auto& lock) {
    lock.unlock();
    while (!is_over()) usleep(100);
    lock.lock();
  };
  return work;
}

Work writing(const CUstreamBatchMemOpParams& operation) {
  const auto& write = operation.writeValue;
  require(write.flags == CU_STREAM_WRITE_VALUE_DEFAULT, "the flag is not supported");
  Work work;
  work.run = [word = use_word(work, write.address), value = write.value64](auto&) {
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
  };
  return work;
}

bool overlap(const void* one, size_t bytes, const void* other, size_t other_bytes) {
  const auto at = [](const void* address) { return reinterpret_cast<uintptr_t>(address); };
  return at(one) < at(other) + other_bytes && at(other) < at(one) + bytes;
}

Work copying(void* to, const void* from, size_t bytes) {
  require(!overlap(to, bytes, from, bytes), "the ranges overlap");
  Work work;
  work.run = [=](auto& lock) {
    lock.unlock();
    std::memcpy(to, from, bytes);
    lock.lock();
  };
  work.will_end = [] { return true; };
  return work;
}

// The device must reach both sides.
void copy_for_the_library(void* to, const void* from, size_t bytes, Stream& stream) {
  Work work = copying(to, from, bytes);
  use(work, from, bytes, "the source");
  use(work, to, bytes, "the destination");
  await_room(stream);
  hold_if_chosen(stream, "cudaMemcpyAsync");
  submit(stream, std::move(work));
}

// Such a copy needs no peer access, and either side may be pageable memory. That is read before the
// call returns, and a call that writes it returns only once the copy has ended.
void copy_for_the_application(void* to, const void* from, size_t bytes, cudaStream_t handle) {
  const auto stream = find_stream(handle);
  const bool reads_pageable = !mapping_around(from, 1), writes_pageable = !mapping_around(to, 1);
  const auto staged = std::make_shared<std::string>();
  if (reads_pageable && !stream->capture) {
    from = staged->assign(static_cast<const char*>(from), bytes).data();
  }
  Work work = copying(to, from, bytes);
  work.run = [copy = work.run, staged](auto& lock) { copy(lock); };
  work.footprint.name = "a copy";
  for (const Access& side : {Access{from, bytes, false}, Access{to, bytes, true}}) {
    if (side.writes ? writes_pageable : reads_pageable) continue;
    work.memory.push_back(mapping_around(side.data, bytes));
    require(work.memory.back() != nullptr, "the copy runs beyond an allocation");
    work.footprint.accesses.push_back(side);
  }
  await_room(*stream);
  submit(*stream, std::move(work));
  if (writes_pageable) synchronize(stream);
}

}  // namespace

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t handle) {
  return runtime_call("cudaMemcpyAsync", [&] {
    if (kind != cudaMemcpyDefault) return copy_for_the_application(to, from, bytes, handle);
    copy_for_the_library(to, from, bytes, *stream_of_this_context(handle));
  });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t handle) {
  return runtime_call("cudaMemcpyPeerAsync",
                      [&] { copy_for_the_application(to, from, bytes, handle); });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  return runtime_call("cudaMemcpy", [&] {
    copy_for_the_application(to, from, bytes, cudaStreamLegacy);
    synchronize(find_stream(cudaStreamLegacy));
  });
}

#if CUDART_VERSION >= 12080
// As it was in CUDA 12.8. Its copies have no order, so here the last comes first.
#undef cuMemcpyBatchAsync
SIM_EXPORT CUresult cuMemcpyBatchAsync(CUdeviceptr* to, CUdeviceptr* from, size_t* bytes,
                                       size_t count, CUmemcpyAttributes* attributes, size_t* firsts,
                                       size_t attribute_count, size_t*, CUstream handle) {
  return driver_call("cuMemcpyBatchAsync", [&] {
    const auto stream = stream_of_this_context(handle);
    require(stream->kind != Stream::Kind::kLegacy, "the legacy stream takes no batch");
    require(count > 0 && attribute_count == 1 && firsts[0] == 0 &&
                attributes->srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            "a bad count, or attributes that are not simulated");
    const auto at = [](CUdeviceptr address) { return reinterpret_cast<void*>(address); };
    for (size_t one = 0; one < count; ++one) {
      for (size_t other = 0; other < count; ++other) {
        for (const CUdeviceptr side : {to[other], from[other]}) {
          require(one == other || !overlap(at(to[one]), bytes[one], at(side), bytes[other]),
                  "a copy depends on another of its batch");
        }
      }
    }
    while (count-- > 0) copy_for_the_library(at(to[count]), at(from[count]), bytes[count], *stream);
  });
}
#endif

CUresult cuStreamBatchMemOp(CUstream handle, unsigned count, CUstreamBatchMemOpParams* operations,
                            unsigned flags) {
  return driver_call("cuStreamBatchMemOp", [&] {
    require(flags == 0 && count > 0 && count < 256, "bad flags or a bad count");
    const auto stream = stream_of_this_context(handle);
    for (unsigned index = 0; index < count; ++index) {
      const bool writes = operations[index].operation == CU_STREAM_MEM_OP_WRITE_VALUE_64;
      Work work = writes ? writing(operations[index]) : waiting(operations[index]);
      await_room(*stream);
      submit(*stream, std::move(work));
    }
  });
}

cudaError_t cudaHostRegister(void* data, size_t bytes, unsigned flags) {
  return runtime_call("cudaHostRegister", [&] {
    forbid_during_capture();
    require(flags == cudaHostRegisterMapped, "the flags are not simulated");
    const auto* start = static_cast<const std::byte*>(data);
    for (const auto& [other, mapping] : forever<Registered>()) {
      const auto* other_start = static_cast<const std::byte*>(other);
      require(start + bytes <= other_start || other_start + mapping->bytes <= start,
              "the memory is registered already", cudaErrorHostMemoryAlreadyRegistered);
    }
    const Context& context = current_context();
    void* alias = mremap(data, 0, bytes, MREMAP_MAYMOVE);
    require(alias != MAP_FAILED, "only whole pages of shared memory are simulated");
    // Every mapping has pages, although this one shows others.
    add_mapping(Mapping::Kind::kPinned, Pages::create(Pages::kHost, 1, Sharing::kLegacy),
                static_cast<std::byte*>(alias), bytes, "registered memory")
        .context = &context;
    forever<Registered>()[data] = mapping_around(alias, bytes);
  });
}

cudaError_t cudaHostGetDevicePointer(void** address, void* data, unsigned flags) {
  return runtime_call("cudaHostGetDevicePointer", [&] {
    require(flags == 0, "flags must be 0");
    const auto& mapping = find_registered(data);
    require(mapping->is_accessible_to(current_context()), "another context registered the memory");
    *address = mapping->data;
  });
}

cudaError_t cudaHostUnregister(void* data) {
  return runtime_call("cudaHostUnregister", [&] {
    forbid_during_capture();
    unsigned char is_resident;
    require(mincore(data, 1, &is_resident) == 0, "the memory was unmapped while it was registered");
    require(find_registered(data)->is_accessible_to(current_context()),
            "another context registered the memory");
    remove_mapping(*find_registered(data));
    forever<Registered>().erase(data);
    // Nothing promises this wait, so it comes too late to protect the memory.
    wait_for_context(current_context());
  });
}
