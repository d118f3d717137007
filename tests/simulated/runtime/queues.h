// Work that runs in order on a thread of its own, or two with dependent launches. Streams and
// graphs are made of it.
#pragma once

#include <deque>

#include "machine.h"
#include "races.h"

namespace sim {

struct Mapping;

// A point in a queue. A null Mark has always been reached.
struct MarkState {
  bool reached = false;
  uint64_t reached_at_ns = 0;
  Clock clock;
};
using Mark = std::shared_ptr<MarkState>;

struct Work {
  // Entered under the lock, which it releases while it is busy. May be empty.
  std::function<void(std::unique_lock<std::mutex>&)> run;
  std::vector<std::shared_ptr<Mapping>> memory;
  // Whether, once it runs, it needs nothing more in order to end. A kernel cannot tell.
  std::function<bool()> will_end;
  Footprint footprint;
  // It waits for an event or a word, and does nothing else.
  bool is_a_wait = false;
  bool is_a_kernel = false;
  // A dependent launch. It starts as soon as a kernel before it in its queue has, even if events
  // are recorded between them. That kernel need not have let it: CUDA promises to show none of its
  // writes before the wait, so on a GPU too the dependent may find memory as it was back then.
  bool is_dependent = false;
};

inline Work a_wait() {
  Work work;
  work.is_a_wait = true;
  return work;
}

// One of the few queues through which all of a context's streams reach the GPU. Its entries leave
// it in order: a kernel or a copy when it starts, and a wait when it is over. An entry that cannot
// leave thus holds up other streams. Recording an event holds up nothing.
struct HardwareQueue {
  Mark emptied;  // reached once all entries so far have left
};

class Queue {
 public:
  explicit Queue(Context& context);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  // What is queued still runs.
  ~Queue();

  // The work starts after the queue's earlier work, after every mark, and in its turn in the
  // hardware queue. A program cannot rely on that turn, so it hides no race.
  Mark push(Work work, std::vector<Mark> after = {}, HardwareQueue* hardware = nullptr);
  size_t length() const;
  Mark tail() const;

 private:
  std::shared_ptr<struct Backlog> backlog_;
};

// For the `run` of dependent work, under the lock. The first says whether it has yet to wait. The
// second waits until the earlier work has ended, and is false if the context then runs no more.
bool has_started_early();
bool await_earlier_work();

inline bool is_reached(const Mark& mark) { return !mark || mark->reached; }
// Lets the work that waits for the mark start.
void reach(MarkState& mark);
// Blocks the host until the marks are reached. All that it queues later is known to follow them.
void synchronize(const std::vector<Mark>& marks);

// The ends of all that has been queued in the context so far.
std::vector<Mark> ends_of(const Context& context);
// For a wait that CUDA may make but does not promise, so that a program cannot rely on its order.
void wait_for_context(const Context& context);

// Whether any unfinished work in this process uses the memory.
bool is_in_use(const Mapping& mapping);

}  // namespace sim
