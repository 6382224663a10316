// Registers the emulated device with PyTorch, and gives Python the few things that PyTorch has no binding for.
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "kernels.h"
#include "process_group.h"
#include "runtime.h"

namespace emulated {

C10_REGISTER_GUARD_IMPL(CUDA, Runtime);
static const bool has_allocator = (c10::SetAllocator(c10::kCUDA, &device_allocator), true);

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_kernel>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy_);
  library.impl("record_stream", record_stream);
  library.impl("set_", set_empty);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Storage_storage_offset", set_storage_at);
  library.impl("set_.source_Tensor", set_tensor);
  // PyTorch's own kernels for these would look for cuDNN.
  for (auto* name : {"convolution", "convolution_backward"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_kernel>());
}

static void attach_nccl(const c10::intrusive_ptr<c10d::ProcessGroup>& group, int64_t timeout_ms) {
  auto backend = c10::make_intrusive<ProcessGroupNccl>(group->getStore(), group->getRank(), group->getSize(),
                                                       std::chrono::milliseconds(timeout_ms));
  group->setBackend(c10::kCUDA, c10d::ProcessGroup::NCCL, backend);
}

// DistributedDataParallel needs a timer for its device, for statistics only.
struct Timer : c10d::Timer {
  explicit Timer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

}  // namespace emulated

namespace at {
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, emulated::Hooks)
}

namespace c10d {
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, emulated::Timer)
}

extern "C" {

// Its schemas name a class of torch.distributed, so this runs once PyTorch has been imported.
void define_operators() {
  auto* library = new torch::Library(torch::Library::DEF, "emulated_cuda", std::nullopt, __FILE__, __LINE__);
  library->def("attach_nccl", emulated::attach_nccl);
  library->def("default_generator", [](int64_t device) { return emulated::default_generator(device); });
}

void set_listener(void (*listener)(int, const char*)) { emulated::listener = listener; }
void set_waits_are_errors(bool value) { emulated::waits_are_errors = value; }
void resize_storage(c10::StorageImpl* storage, size_t size) { emulated::resize_storage(*storage, size); }
int open_communicators() { return emulated::open_communicators; }
int device_count() { return emulated::kDevices; }
int current_device() { return emulated::current_device; }
void set_device(int device) { emulated::current_device = device; }
int current_stream_id(int device) { return emulated::current_stream_ids[device]; }
void set_stream_id(int device, int id) { emulated::current_stream_ids[device] = id; }
}
