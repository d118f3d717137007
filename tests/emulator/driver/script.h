// What a test asks the driver to run. tests/emulator/scenario.py writes it, one item to a line.
#pragma once

#include <istream>
#include <string>
#include <vector>

#include "core/plan.h"
#include "cuda/group.h"

namespace pc::driver {

struct Shape {
  int ranks;
  int blocks;
  int threads;
  int64_t slot_bytes;
  int64_t link_bytes_per_block;
  int64_t chunk_bytes_hint;
  uint64_t calls_before;  // the group starts as if it had made so many calls,
  uint64_t steps_before;  // and so many steps on every link
  int64_t packet_link_bytes;
  int64_t staging_bytes;  // 0 without a switch
  bool switch_reaches_heaps;
  bool has_words;  // or else small calls go as in a group that is too large for them
};

struct BufferSpec {
  int rank;
  int64_t bytes;
  int misalignment;
  int64_t heap_offset;  // negative if it is not in the heap
};

// Some bytes of a buffer.
struct Piece {
  int buffer;
  int64_t offset;
  int64_t bytes;
};

// A call's input or output: nothing, one piece, or a list with a piece for each rank.
struct SideSpec {
  bool is_list;
  std::vector<Piece> pieces;
};

// A call whose kernel arguments are made once, however often it is launched.
struct CallSpec {
  static constexpr int kNoBuffer = -1;

  int rank;
  Call call;
  Hints hints;
  SideSpec input;
  SideSpec output;
  double factor;
  int factor_buffer;
  uint64_t timeout_ns;
  SideSpec fused;  // the segments, or the residual, the weight and the normed rows
  float eps;
};

// The verbs are listed in driver/main.cpp.
struct Action {
  std::string verb;
  int64_t first;
  int64_t second;
};

struct Script {
  uint64_t seed;
  bool os_threads;  // one for each rank, in place of the simulation
  Shape shape;
  gpu::Wiring wiring;
  std::vector<std::pair<int, int>> detours;
  std::vector<BufferSpec> buffers;
  std::vector<CallSpec> calls;
  std::vector<std::vector<Action>> hosts;  // one for each rank, then any others
};

// Throws std::runtime_error at a line that it cannot read.
Script read_script(std::istream& lines);

}  // namespace pc::driver
