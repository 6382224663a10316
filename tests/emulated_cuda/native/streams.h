// Streams, and what is ordered before what.
//
// A kernel runs on the CPU as soon as it is launched. Beside that, each stream and the host keep a vector clock: how
// much of every stream's work is certain to be done before their next step. A real device promises no more, so two
// accesses that the clocks leave unordered are a race, whichever would have come first on hardware.
#pragma once

#include <c10/core/Stream.h>

#include <atomic>
#include <future>
#include <map>
#include <mutex>
#include <vector>

#include "reports.h"

namespace emulated {

constexpr int kDevices = 8;
constexpr int kStreamPool = 64;  // As in PyTorch, new streams come from a pool for each device, in turn.

// Tensors may be freed while the process exits, so state is never destroyed.
template <class T>
T& immortal() {
  return *new T();
}

inline auto& state_mutex = immortal<std::recursive_mutex>();
using Lock = std::lock_guard<std::recursive_mutex>;

// The `count`th piece of work on a stream.
struct Moment {
  int timeline;
  int64_t count;
};

// For each timeline, how many pieces of its work are done.
class Clock {
 public:
  int64_t at(int timeline) const { return timeline < static_cast<int>(counts_.size()) ? counts_[timeline] : 0; }
  bool covers(Moment moment) const { return at(moment.timeline) >= moment.count; }

  bool covers(const Clock& other) const {
    for (int timeline = 0; timeline < static_cast<int>(other.counts_.size()); timeline++)
      if (at(timeline) < other.at(timeline)) return false;
    return true;
  }

  void join(const Clock& other) {
    size_t size = other.counts_.size();
    if (counts_.size() < size) counts_.resize(size);
    int64_t* ours = counts_.data();
    const int64_t* theirs = other.counts_.data();
    for (size_t i = 0; i < size; i++)
      if (ours[i] < theirs[i]) ours[i] = theirs[i];
  }

  Moment advance(int timeline) {
    if (static_cast<int>(counts_.size()) <= timeline) counts_.resize(timeline + 1);
    return {timeline, ++counts_[timeline]};
  }

 private:
  std::vector<int64_t> counts_;
};

// A stream's place in the clocks, and its own clock.
struct Timeline {
  int index;
  c10::Stream stream;
  Clock clock;
};

inline auto& timelines = immortal<std::map<std::pair<int, int>, Timeline>>();
inline auto& host_clock = immortal<Clock>();
inline std::atomic<int64_t> launches = 0;

inline Timeline& timeline_of(c10::Stream stream) {
  Lock lock(state_mutex);
  std::pair<int, int> key(stream.device_index(), stream.id());
  return timelines.try_emplace(key, Timeline{static_cast<int>(timelines.size()), stream, {}}).first->second;
}

inline std::string stream_name(int index) {
  Lock lock(state_mutex);
  for (auto& [key, timeline] : timelines)
    if (timeline.index == index) return key.second ? c10::str("stream ", key.second) : "the default stream";
  return "?";
}

// What is certain to be done before the next work on `stream` starts.
inline Clock clock_of(c10::Stream stream) {
  Lock lock(state_mutex);
  return timeline_of(stream).clock;
}

inline void order_after(c10::Stream stream, const Clock& clock) {
  Lock lock(state_mutex);
  timeline_of(stream).clock.join(clock);
}

inline Moment enqueue(c10::Stream stream) {
  Lock lock(state_mutex);
  launches++;
  Timeline& timeline = timeline_of(stream);
  timeline.clock.join(host_clock);
  return timeline.clock.advance(timeline.index);
}

// The current device and streams belong to a thread.

inline thread_local int current_device = 0;
inline thread_local int current_stream_ids[kDevices] = {};

inline int device_or_current(int index) {
  TORCH_CHECK(index < kDevices, "CUDA error: invalid device ordinal");
  return index < 0 ? current_device : index;
}

inline c10::Stream make_stream(int device, int id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(c10::kCUDA, device_or_current(device)), id);
}

inline c10::Stream current_stream(int device) {
  return make_stream(device, current_stream_ids[device_or_current(device)]);
}

inline c10::Stream stream_from_pool(int device) {
  static std::atomic<int> taken[kDevices];
  return make_stream(device, 1 + taken[device_or_current(device)]++ % kStreamPool);
}

// NCCL's work alone cannot run at its launch, since it needs other ranks. A thread runs it, and whatever is ordered
// after it is held up until it has ended. That is the device waiting, and is not reported as a wait of the host.

// Its value describes a fault, or is empty.
using Outcome = std::shared_future<std::string>;

struct Transfer {
  Moment moment;
  Outcome outcome;
};

inline auto& transfers = immortal<std::vector<Transfer>>();

inline bool has_ended(const Outcome& outcome) {
  return outcome.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

inline std::vector<Outcome> transfers_before(const Clock& clock) {
  Lock lock(state_mutex);
  std::vector<Outcome> found;
  for (auto& transfer : transfers)
    if (clock.covers(transfer.moment)) found.push_back(transfer.outcome);
  return found;
}

inline void finish_transfers_before(const Clock& clock) {
  auto outcomes = transfers_before(clock);
  if (outcomes.empty()) return;
  for (auto& outcome : outcomes) outcome.wait();
  std::vector<std::string> faults;
  {
    Lock lock(state_mutex);
    std::erase_if(transfers, [&](const Transfer& transfer) {
      if (!has_ended(transfer.outcome)) return false;
      if (!transfer.outcome.get().empty()) faults.push_back(transfer.outcome.get());
      return true;
    });
  }
  for (auto& fault : faults) report(Report::Fault, fault);
}

// Starts a kernel, which the caller then runs.
inline Moment launch(c10::Stream stream) {
  finish_transfers_before(clock_of(stream));
  return enqueue(stream);
}

}  // namespace emulated
