// The interfaces through which PyTorch finds a device, its streams and its events.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "generator.h"
#include "host.h"

namespace emulated {

struct Event {
  Clock clock;
  int64_t launches_then = launches;
  std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
};

struct Runtime : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using DeviceIndex = c10::DeviceIndex;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(c10::kCUDA, current_device); }
  void setDevice(Device device) const override { current_device = device_or_current(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }

  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getStream(Device device) const override { return current_stream(device.index()); }
  Stream getDefaultStream(Device device) const override { return make_stream(device.index(), 0); }
  Stream getNewStream(Device device, int) const override { return stream_from_pool(device.index()); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return stream_from_pool(device.index()); }
  bool queryStream(const Stream& stream) const override { return poll(clock_of(stream), launches); }
  void synchronizeStream(const Stream& stream) const override { host_wait(clock_of(stream), "Stream.synchronize"); }

  Stream exchangeStream(Stream stream) const override {
    Stream previous = getStream(stream.device());
    current_stream_ids[stream.device_index()] = stream.id();
    return previous;
  }

  void synchronizeDevice(const DeviceIndex device) const override {
    Clock everything;
    {
      Lock lock(state_mutex);
      for (auto& [key, timeline] : timelines)
        if (timeline.stream.device_index() == device_or_current(device)) everything.join(timeline.clock);
    }
    host_wait(everything, "torch.cuda.synchronize");
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    device_allocator.recordStream(pointer, stream);
  }

  // An event that was never recorded is a null pointer.

  void record(void** event, const Stream& stream, const DeviceIndex, const c10::EventFlag) const override {
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = Event{clock_of(stream)};
  }

  void block(void* event, const Stream& stream) const override {
    if (event) order_after(stream, static_cast<Event*>(event)->clock);
  }

  bool queryEvent(void* event) const override {
    return !event || poll(static_cast<Event*>(event)->clock, static_cast<Event*>(event)->launches_then);
  }

  void synchronizeEvent(void* event) const override {
    if (event) host_wait(Clock(static_cast<Event*>(event)->clock), "Event.synchronize");
  }

  double elapsedTime(void* start, void* end, const DeviceIndex) const override {
    auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  void destroyEvent(void* event, const DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
};

struct Hooks : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return emulated::current_device; }
  c10::DeviceIndex current_device() const override { return emulated::current_device; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override { return default_generator(device); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override { return at::make_generator<Generator>(index); }
};

}  // namespace emulated
