#include "queues.h"

#include <signal.h>

#include <algorithm>
#include <condition_variable>
#include <map>
#include <thread>
#include <utility>

#include "mappings.h"
#include "os/clock.h"

namespace sim {

struct Backlog {
  struct Item {
    enum class State { kQueued, kStartedEarly, kRunning };

    Work work;
    std::vector<Mark> after;
    Mark earlier;  // the end of the item before
    Mark end;
    Mark turn;    // reached once it is first in its hardware queue
    Mark leaves;  // for the next entry there
    State state = State::kQueued;

    bool is_ready() const {
      return state == State::kQueued && is_reached(turn) &&
             std::all_of(after.begin(), after.end(), is_reached);
    }
  };

  Item* next_in_order() { return !items.empty() && items[0].is_ready() ? &items[0] : nullptr; }

  // A dependent launch that may start beside the kernel which is running.
  Item* next_to_start_early() {
    if (items.empty() || items[0].state != Item::State::kRunning || !items[0].work.is_a_kernel) {
      return nullptr;
    }
    for (auto item = items.begin() + 1; item != items.end() && item->is_ready(); ++item) {
      if (item->work.is_dependent) return &*item;
      if (item->work.run || item->work.is_a_wait) break;
    }
    return nullptr;
  }

  Item* next() { return next_in_order() ? next_in_order() : next_to_start_early(); }

  // The first thread may be busy with a kernel beside which another starts, or with that other one,
  // which waits for the events between the two.
  Item* next_for_second_thread() {
    Item* const item = next();
    return item && (item != &items[0] || !item->work.run) ? item : nullptr;
  }

  Context* context;
  std::deque<Item> items;
  bool closed = false;
  bool has_second_thread = false;
  size_t number = 0;  // its place in clocks
  Mark end;           // of the last item, even if that has left
  std::condition_variable wake;
};

namespace {

using Backlogs = std::set<std::shared_ptr<Backlog>>;
using Retired = std::map<const Context*, Mark>;
using State = Backlog::Item::State;

// What this thread is running.
thread_local Backlog* own_backlog = nullptr;
thread_local Backlog::Item* own_item = nullptr;

// Makes the item run for good. After an error in a kernel, a context runs nothing more.
bool begin(Backlog& backlog, Backlog::Item& item) {
  item.state = State::kRunning;
  backlog.wake.notify_all();
  announce_change();
  if (item.leaves && !item.work.is_a_wait) reach(*item.leaves);
  for (const auto& mapping : item.work.memory) {
    if (!mapping->freed) continue;
    record_violation("work ran after its memory was freed");
    backlog.context->sticky_error = cudaErrorIllegalAddress;
  }
  return backlog.context->sticky_error == cudaSuccess;
}

// Runs the items that `choose` gives, until the queue has been closed and has run dry.
void run_items(Backlog& backlog, Backlog::Item* (Backlog::*choose)(),
               std::unique_lock<std::mutex>& lock) {
  sigset_t all;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV);
  pthread_sigmask(SIG_SETMASK, &all, nullptr);

  act_as_the_gpu();
  own_backlog = &backlog;
  while (true) {
    backlog.wake.wait(lock, [&] {
      return (own_item = (backlog.*choose)()) || (backlog.closed && backlog.items.empty());
    });
    if (!own_item) return;
    Backlog::Item& item = *own_item;
    if (&item != &backlog.items[0]) item.state = State::kStartedEarly;
    if ((has_started_early() || begin(backlog, item)) && item.work.run) item.work.run(lock);
    if (has_started_early()) await_earlier_work();  // its kernel broke a rule before its wait
    if (!is_reached(item.leaves)) reach(*item.leaves);
    const Mark end = item.end;
    backlog.items.pop_front();
    backlog.wake.notify_all();
    reach(*end);
  }
}

void serve_dependents(const std::shared_ptr<Backlog>& backlog) {
  auto lock = lock_all();
  run_items(*backlog, &Backlog::next_for_second_thread, lock);
}

void serve(const std::shared_ptr<Backlog>& backlog) {
  auto lock = lock_all();
  run_items(*backlog, &Backlog::next, lock);
  Mark& retired = forever<Retired>()[backlog->context];
  const Mark both = std::make_shared<MarkState>(*backlog->end);
  if (retired) both->clock.join(retired->clock);
  retired = both;
  forever<Backlogs>().erase(backlog);
}

}  // namespace

bool has_started_early() { return own_item->state == State::kStartedEarly; }

bool await_earlier_work() {
  wait_until([] { return is_reached(own_item->earlier); });
  return begin(*own_backlog, *own_item);
}

Queue::Queue(Context& context) : backlog_(std::make_shared<Backlog>()) {
  backlog_->context = &context;
}

Queue::~Queue() {
  backlog_->closed = true;
  backlog_->wake.notify_all();
}

Mark Queue::tail() const { return backlog_->end; }

Mark Queue::push(Work work, std::vector<Mark> after, HardwareQueue* hardware) {
  // torch makes over a hundred streams and uses few, so the thread starts with the first work.
  if (!backlog_->end) {
    static size_t queues = 0;
    backlog_->number = queues++;
    forever<Backlogs>().insert(backlog_);
    std::thread(serve, backlog_).detach();
  }
  if (work.is_dependent && !std::exchange(backlog_->has_second_thread, true)) {
    std::thread(serve_dependents, backlog_).detach();
  }
  const Mark earlier = backlog_->end, end = std::make_shared<MarkState>();
  if (earlier) end->clock = earlier->clock;
  for (const Mark& mark : after) {
    if (mark) end->clock.join(mark->clock);
  }
  find_races(work.footprint, backlog_->number, end->clock);
  backlog_->end = end;
  const Mark turn = hardware ? hardware->emptied : nullptr;
  Mark leaves;
  if (hardware && (work.run || work.is_a_wait)) {
    hardware->emptied = leaves = std::make_shared<MarkState>();
  }
  backlog_->items.push_back({std::move(work), std::move(after), earlier, end, turn, leaves});
  backlog_->wake.notify_all();
  return end;
}

void reach(MarkState& mark) {
  mark.reached = true;
  mark.reached_at_ns = pc::monotonic_ns();
  for (const auto& backlog : forever<Backlogs>()) {
    if (backlog->next()) backlog->wake.notify_all();
  }
  announce_change();
}

void synchronize(const std::vector<Mark>& marks) {
  wait_until([&] { return std::all_of(marks.begin(), marks.end(), is_reached); });
  for (const Mark& mark : marks) {
    if (mark) note_seen_by_the_host(mark->clock);
  }
}

size_t Queue::length() const { return backlog_->items.size(); }

std::vector<Mark> ends_of(const Context& context) {
  std::vector<Mark> ends;
  for (const auto& backlog : forever<Backlogs>()) {
    if (backlog->context == &context) ends.push_back(backlog->end);
  }
  // A queue that has been closed and has run dry leaves only its clock.
  ends.push_back(forever<Retired>()[&context]);
  return ends;
}

void wait_for_context(const Context& context) {
  const std::vector<Mark> ends = ends_of(context);
  wait_until([&] { return std::all_of(ends.begin(), ends.end(), is_reached); });
}

bool is_in_use(const Mapping& mapping) {
  for (const auto& backlog : forever<Backlogs>()) {
    for (const Backlog::Item& item : backlog->items) {
      for (const auto& used : item.work.memory) {
        if (used.get() == &mapping) return true;
      }
    }
  }
  return false;
}

}  // namespace sim

// Returns once all work that can start has started, so that a test need not sleep to see that some
// has not.
SIM_EXPORT void simSettle() {
  using namespace sim;
  const auto lock = lock_all();
  wait_until([] {
    const Backlogs& backlogs = forever<Backlogs>();
    return std::none_of(backlogs.begin(), backlogs.end(), [](const auto& backlog) {
      if (backlog->next()) return true;
      if (backlog->items.empty() || backlog->items[0].state == State::kQueued) return false;
      if (backlog->items[0].state == State::kStartedEarly) return true;
      const Work& work = backlog->items[0].work;
      return !work.run || (work.will_end && work.will_end());
    });
  });
}
