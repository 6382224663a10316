// Where the host meets the device: waits, and copies between their memories.
//
// The device lags as far as CUDA allows. A non-blocking copy to pinned memory leaves NaN there until the host has
// waited for it, and one from pinned memory counts as reading it until then.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

#include "memory.h"

namespace emulated {

// A non-blocking copy that the host has not waited for.
struct PendingCopy {
  Moment moment;
  Use use;        // What it does to `pinned`.
  Tensor pinned;  // Holding it keeps the memory, as PyTorch's pinned allocator does.
  Tensor values;
};

inline auto& pending_copies = immortal<std::vector<PendingCopy>>();

inline Range addresses_of(const Tensor& x) {
  auto base = reinterpret_cast<size_t>(x.storage().data());
  Range range = range_of(x);
  return {base + range.begin, base + range.end};
}

inline bool same_bits(const Tensor& x, const Tensor& contiguous) {
  return !std::memcmp(x.contiguous().const_data_ptr(), contiguous.const_data_ptr(), contiguous.nbytes());
}

// Ends the pending copies that `is_due` selects, in the order of their launch.
template <class Predicate>
void complete_copies(Predicate is_due) {
  std::vector<PendingCopy> due;
  {
    Lock lock(state_mutex);
    std::erase_if(pending_copies, [&](const PendingCopy& copy) { return is_due(copy) && (due.push_back(copy), true); });
  }
  c10::InferenceMode no_autograd;
  for (auto& copy : due) {
    if (copy.use == Use::Write)
      copy.pinned.copy_(copy.values);
    else if (!same_bits(copy.pinned, copy.values))
      report(Report::Fault, "race: the host wrote pinned memory that a non-blocking copy may still have been reading");
  }
}

// The host learns that the work up to `clock` is done.
inline void catch_up(const Clock& clock) {
  finish_transfers_before(clock);
  {
    Lock lock(state_mutex);
    host_clock.join(clock);
  }
  complete_copies([](const PendingCopy& copy) { return host_clock.covers(copy.moment); });
}

inline bool waits_are_errors = false;  // torch.cuda.set_sync_debug_mode("error")

inline void host_wait(const Clock& clock, const std::string& cause) {
  TORCH_CHECK(!waits_are_errors, "called a synchronizing CUDA operation: ", cause);
  report(Report::HostWait, cause);
  catch_up(clock);
}

constexpr int kLaunchQueue = 1024;  // About how far a real host can run ahead of its device.
constexpr int kSpinningPolls = 100;

// Whether the work up to `clock`, queued when there had been `launches_then` launches, is done. It is once the host is
// a whole queue ahead. A host that polls again and again, and launches nothing, is waiting.
inline bool poll(const Clock& clock, int64_t launches_then) {
  static int64_t launches_at_last_poll = -1, polls = 0;
  bool spinning;
  {
    Lock lock(state_mutex);
    if (host_clock.covers(clock)) return true;
    polls = std::exchange(launches_at_last_poll, launches.load()) == launches ? polls + 1 : 0;
    spinning = polls >= kSpinningPolls;
  }
  for (auto& outcome : transfers_before(clock))
    if (!has_ended(outcome)) return false;
  if (launches - launches_then > kLaunchQueue)
    catch_up(clock);
  else if (spinning)
    host_wait(clock, "polling in a loop");
  else
    return false;
  return true;
}

// Settles the pending copies that use the same host memory as a new one on `stream`.
inline void follow_pending_copies(const Tensor& host, Use use, c10::Stream stream) {
  Clock clock = clock_of(stream);
  Range addresses = addresses_of(host);
  bool races = false;
  complete_copies([&](const PendingCopy& copy) {
    if (!addresses.overlaps(addresses_of(copy.pinned)) || (use == Use::Read && copy.use == Use::Read)) return false;
    races |= !clock.covers(copy.moment);
    return true;
  });
  if (races) report(Report::Fault, "race: copies on two streams use the same pinned memory in no order");
}

inline void copy_between_devices(const Tensor& to, const Tensor& from) {
  c10::Stream stream = current_stream(from.get_device()), other = current_stream(to.get_device());
  order_after(stream, clock_of(other));
  Moment moment = launch(stream);
  note_access(from, Use::Read, stream, moment, "copy_");
  note_access(to, Use::Write, stream, moment, "copy_");
  cpu_alias(to).copy_(cpu_alias(from));
  order_after(other, clock_of(stream));
}

inline void copy_across_bus(const Tensor& to, const Tensor& from, bool non_blocking) {
  bool to_host = from.is_cuda();
  const Tensor &device = to_host ? from : to, host = cpu_alias(to_host ? to : from);
  Use host_use = to_host ? Use::Write : Use::Read;
  c10::Stream stream = current_stream(device.get_device());
  Moment moment = launch(stream);
  note_access(device, to_host ? Use::Read : Use::Write, stream, moment, "copy_");
  follow_pending_copies(host, host_use, stream);
  cpu_alias(to).copy_(cpu_alias(from));

  // PyTorch copies to a host tensor that has gaps through pageable memory, and CUDA makes that wait.
  bool direct = is_pinned(host.const_data_ptr()) && host.is_non_overlapping_and_dense();
  if (non_blocking && direct) {
    PendingCopy copy{moment, host_use, host, host.clone(c10::MemoryFormat::Contiguous)};
    if (to_host) poison(host.mutable_data_ptr(), host.nbytes());
    Lock lock(state_mutex);
    pending_copies.push_back(std::move(copy));
  } else if (to_host) {
    host_wait(clock_of(stream), "a copy to the host");
  } else if (!non_blocking) {
    host_wait(clock_of(stream), "a blocking copy to the device");
  }
}

inline Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (!to.numel()) return to;
  if (from._is_zerotensor()) return to.zero_();
  check_has_memory(to);
  check_has_memory(from);
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  if (to.is_cuda() && from.is_cuda())
    copy_between_devices(to, from);
  else
    copy_across_bus(to, from, non_blocking);
  return to;
}

}  // namespace emulated
