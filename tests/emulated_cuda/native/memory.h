// Device memory, which remembers who has accessed it, and pinned host memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <cstring>

#include "streams.h"

namespace emulated {

using at::Tensor;

enum class Use { Read, Write };

// Bytes `begin` to `end`.
struct Range {
  size_t begin, end;
  bool overlaps(Range other) const { return begin < other.end && other.begin < end; }
  bool contains(Range other) const { return begin <= other.begin && other.end <= end; }
};

// From the first element of a tensor to its last, in its storage.
inline Range range_of(const Tensor& x) {
  size_t begin = x.storage_offset() * x.itemsize(), length = 1;
  if (!x.numel()) return {begin, begin};
  for (int dim = 0; dim < x.dim(); dim++) length += (x.size(dim) - 1) * x.stride(dim);
  return {begin, begin + length * x.itemsize()};
}

struct Access {
  Moment moment;
  Range range;
  Use use;
  std::string kernel;
};

// One allocation. As with PyTorch's caching allocator, it belongs to the stream that was current when it was made:
// that stream may have used it just before, and may reuse it as soon as it is freed.
struct Block {
  std::shared_ptr<void> bytes;  // Shared with NCCL's threads, so that an early free is a report and not a crash.
  int64_t counted_size;
  c10::Stream owner;
  std::vector<c10::Stream> recorded;  // By `record_stream`: reuse waits for what these have queued at the free.
  std::vector<Access> accesses;
};

// Fresh memory reads as NaN, or as -1.
inline void poison(void* bytes, size_t size) {
  if (size) std::memset(bytes, 0xff, size);
}

inline void* allocate_bytes(size_t size) {
  void* bytes = size ? std::aligned_alloc(64, (size + 63) / 64 * 64) : nullptr;
  poison(bytes, size);
  return bytes;
}

struct Usage {
  int64_t now = 0, peak = 0;
};
inline Usage usage[kDevices];

inline void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  std::string fault;
  {
    Lock lock(state_mutex);
    usage[block->owner.device_index()].now -= block->counted_size;
    const Timeline& owner = timeline_of(block->owner);
    Clock before_reuse = owner.clock;
    before_reuse.join(host_clock);
    for (auto stream : block->recorded) before_reuse.join(timeline_of(stream).clock);
    for (auto& access : block->accesses) {
      if (!before_reuse.covers(access.moment))
        fault = c10::str("early free: memory of ", stream_name(owner.index), " is freed while ", access.kernel, " on ",
                         stream_name(access.moment.timeline), " may still use it");
    }
  }
  if (!fault.empty()) report(Report::Fault, fault);
}

inline Block* block_of(const c10::DataPtr& pointer) {
  return pointer.get_deleter() == free_block ? static_cast<Block*>(pointer.get_context()) : nullptr;
}

inline Block* block_of(const Tensor& x) { return block_of(x.storage().data_ptr()); }

struct DeviceAllocator : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    int64_t counted_size = (size + 511) / 512 * 512;  // The caching allocator rounds up like this.
    auto* block = new Block{{allocate_bytes(size), std::free}, counted_size, current_stream(current_device)};
    Lock lock(state_mutex);
    Usage& used = usage[current_device];
    used.peak = std::max(used.peak, used.now += counted_size);
    const Timeline& owner = timeline_of(block->owner);
    Moment latest{owner.index, owner.clock.at(owner.index)};
    block->accesses.push_back({latest, {0, size}, Use::Write, "the memory's previous use"});
    return {block->bytes.get(), block, free_block, c10::Device(c10::kCUDA, current_device)};
  }

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    Lock lock(state_mutex);
    Block* block = block_of(pointer);
    if (block && !std::ranges::count(block->recorded, stream)) block->recorded.push_back(stream);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* bytes : {&stats.allocated_bytes[0], &stats.active_bytes[0], &stats.reserved_bytes[0]}) {
      bytes->current = usage[device].now;
      bytes->peak = usage[device].peak;
    }
    return stats;
  }

  void resetPeakStats(c10::DeviceIndex device) override { usage[device].peak = usage[device].now; }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void emptyCache(c10::MempoolId_t) override {}
  bool initialized() override { return true; }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    constexpr size_t total = size_t{80} << 30;
    return {total - usage[device].now, total};
  }
};

inline auto& device_allocator = immortal<DeviceAllocator>();

// Notes that `kernel` uses `x`, and reports a race with any earlier use.
inline void note_access(const Tensor& x, Use use, c10::Stream stream, Moment moment, const std::string& kernel) {
  Block* block = block_of(x);
  if (!block || !x.numel()) return;
  Range range = range_of(x);
  std::string fault;
  {
    Lock lock(state_mutex);
    const Clock& clock = timeline_of(stream).clock;
    std::erase_if(block->accesses, [&](const Access& earlier) {
      bool ordered = clock.covers(earlier.moment);
      if (!ordered && range.overlaps(earlier.range) && (use == Use::Write || earlier.use == Use::Write))
        fault = c10::str("race: ", kernel, " on ", stream_name(moment.timeline), " is not ordered after ",
                         earlier.kernel, " on ", stream_name(earlier.moment.timeline));
      bool superseded = ordered && range.contains(earlier.range) && (use == Use::Write || earlier.use == Use::Read);
      return superseded || host_clock.covers(earlier.moment);
    });
    block->accesses.push_back({moment, range, use, kernel});
  }
  if (!fault.empty()) report(Report::Fault, fault);
}

inline void check_has_memory(const Tensor& x) {
  TORCH_CHECK(!x.numel() || range_of(x).end <= x.storage().nbytes(),
              "CUDA error: an illegal memory access: the tensor's storage has been freed or shrunk");
}

// A tensor in `storage`, laid out as `like`.
inline Tensor tensor_in(c10::Storage storage, const Tensor& like) {
  auto key = storage.device_type() == c10::kCUDA ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  auto x = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  x.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  x._set_conj(like.is_conj());
  x._set_neg(like.is_neg());
  return x;
}

// The same bytes as a CPU storage, which does not count as a use of the device's memory.
inline c10::Storage cpu_alias(const c10::Storage& storage) {
  using Bytes = std::shared_ptr<void>;
  Block* block = block_of(storage.data_ptr());
  auto release = [](void* bytes) { delete static_cast<Bytes*>(bytes); };
  c10::DataPtr pointer(storage.data_ptr().get(), new Bytes(block ? block->bytes : nullptr), release, c10::kCPU);
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(pointer), c10::GetCPUAllocator(), true};
}

inline Tensor cpu_alias(const Tensor& x) { return tensor_in(x.is_cuda() ? cpu_alias(x.storage()) : x.storage(), x); }

// A copy on the current device.
inline c10::Storage upload(const c10::Storage& source) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), source.nbytes(), &device_allocator, true);
  if (source.nbytes()) std::memcpy(storage.mutable_data(), source.data(), source.nbytes());
  return storage;
}

inline auto& pinned_sizes = immortal<std::map<const char*, size_t>>();

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* bytes = allocate_bytes(size);
    Lock lock(state_mutex);
    if (bytes) pinned_sizes[static_cast<char*>(bytes)] = size;
    return {bytes, bytes, release, c10::kCPU};
  }

  static void release(void* bytes) {
    Lock lock(state_mutex);
    pinned_sizes.erase(static_cast<char*>(bytes));
    std::free(bytes);
  }

  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
};

inline auto& pinned_allocator = immortal<PinnedAllocator>();

inline bool is_pinned(const void* pointer) {
  auto* address = static_cast<const char*>(pointer);
  Lock lock(state_mutex);
  auto next = pinned_sizes.upper_bound(address);
  return next != pinned_sizes.begin() && address < std::prev(next)->first + std::prev(next)->second;
}

}  // namespace emulated
