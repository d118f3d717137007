// What a GPU thread asks of the scheduler. Any of these but the first five may let others run.
#pragma once

#include <cstddef>
#include <cstdint>

#ifndef PC_EMULATED_WARP
#define PC_EMULATED_WARP 32
#endif

namespace pc::emulator {

int thread_index();
int block_threads();
int block_index();
uint64_t now_ns();
// The block's variable that `key` stands for, which starts as garbage.
void* block_shared(const void* key, size_t bytes);

bool barrier_any(int barrier, int threads, int warp, bool flag);
void spin();
void await_earlier_kernels();
void let_later_kernels_start();

// Each comes right before its access, which the caller makes so that ThreadSanitizer sees it.
void before_flag_load(const uint64_t* flag);
void before_flag_store(const uint64_t* flag);
void before_flag_exchange(const uint64_t* flag);
void before_pack_load(const void* address);
void before_pack_store(const void* address);
void before_word_access(const char* verb, const void* address);  // four bytes of a tensor

// The same place in the memory of each member of a multicast range.
struct Replicas {
  static constexpr int kMost = 16;
  std::byte* at[kMost];
  int count = 0;
};

Replicas replicas_of(const void* multicast);
void before_replica_access(const void* address);

}  // namespace pc::emulator
