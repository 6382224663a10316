// An NCCL communicator: it runs its operations one at a time, in the order of their launch, while the host goes on.
#pragma once

#include <ATen/EmptyTensor.h>

#include <set>
#include <thread>

#include "links.h"

namespace emulated {

// The work of one launch. Several operations share one when they are coalesced.
struct Operation {
  std::string name;
  std::vector<Tensor> inputs, outputs;        // On the device.
  std::vector<Message> sends, receives;       // CPU aliases of those, and scratch.
  std::vector<std::function<void()>> finish;  // The arithmetic, once all messages have arrived.
};

inline std::atomic<int> open_communicators = 0;

class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  const c10::Stream stream;

  Communicator(c10d::Store& store, int rank, int size, int device, std::chrono::milliseconds timeout)
      : stream(stream_from_pool(device)), size_(size) {
    store.set(c10::str("device/", rank), c10::str(device));
    links_ = std::make_shared<Links>(store, rank, size, timeout);
    std::set<std::vector<uint8_t>> devices;
    for (int peer = 0; peer < size; peer++) devices.insert(store.get(c10::str("device/", peer)));
    TORCH_CHECK_WITH(DistBackendError, devices.size() == size, "NCCL error: invalid usage: Duplicate GPU detected");
    open_communicators++;
  }

  // Queues `operation` on `on`, and returns what is done when it is.
  Clock launch(const Operation& operation, c10::Stream on) {
    auto links = open_links();
    TORCH_CHECK_WITH(DistBackendError, links && !broken_, "NCCL communicator was aborted, or a remote process exited");
    report(Report::NcclCall, operation.name);
    std::promise<std::string> ended;
    std::vector<Outcome> earlier;
    Moment moment;
    {
      Lock lock(state_mutex);
      order_after(on, latest_);
      earlier = transfers_before(clock_of(on));
      moment = enqueue(on);
      latest_ = clock_of(on);
      transfers.push_back({moment, ended.get_future().share()});
    }
    for (auto& x : operation.inputs) note_access(x, Use::Read, on, moment, "NCCL's " + operation.name);
    for (auto& x : operation.outputs) note_access(x, Use::Write, on, moment, "NCCL's " + operation.name);
    Operation aliases{operation.name, {}, {}, operation.sends, operation.receives, operation.finish};
    std::thread([self = shared_from_this(), links, earlier, aliases, ended = std::move(ended)]() mutable {
      for (auto& outcome : earlier) outcome.wait();
      ended.set_value(self->run(*links, aliases));
    }).detach();
    return clock_of(on);
  }

  // ncclCommDestroy: it waits for this rank's operations, and for the other ranks to call it too.
  void destroy() {
    auto links = open_links();
    if (!links) return;
    Clock latest = (Lock(state_mutex), latest_);
    finish_transfers_before(latest);
    Operation meeting;
    for (int peer = 0; peer < size_; peer++) {
      meeting.sends.push_back({peer, at::detail::empty_cpu({0}, c10::kByte), "destroy"});
      meeting.receives.push_back(meeting.sends.back());
    }
    std::string fault = run(*links, meeting);
    abort();
    if (!fault.empty()) report(Report::Fault, fault);
  }

  // ncclCommAbort: operations that are under way end at once, with no result.
  void abort() {
    Lock lock(state_mutex);
    if (!links_) return;
    std::exchange(links_, nullptr)->cut();
    open_communicators--;
  }

 private:
  const int size_;
  std::shared_ptr<Links> links_;
  std::atomic<bool> broken_ = false;
  Clock latest_;

  std::shared_ptr<Links> open_links() {
    Lock lock(state_mutex);
    return links_;
  }

  std::string run(Links& links, const Operation& operation) {
    std::string fault;
    try {
      links.exchange(operation.sends, operation.receives);
      c10::InferenceMode no_autograd;
      for (auto& step : operation.finish) step();
      return fault;
    } catch (const LinkFault& error) {
      fault = error.text;
    } catch (const std::exception& error) {
      fault = c10::str("NCCL's ", operation.name, " failed: ", error.what());
    } catch (const LinkClosed&) {
    }
    broken_ = true;
    links.cut();
    return fault;
  }
};

}  // namespace emulated
