// The device's kernels: each operator runs its CPU kernel on the device's memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>

#include "generator.h"
#include "host.h"

namespace emulated {

// One call of an operator. Its arguments are at the top of `stack`, and its results replace them.
class KernelCall {
 public:
  KernelCall(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op), stack_(stack), name_(op.schema().name().substr(op.schema().name().find("::") + 2)) {}

  void run() {
    arguments_to_cpu();
    c10::DeviceGuard on_device(c10::Device(c10::kCUDA, device_or_current(device_)));
    stream_ = current_stream(current_device);
    if (index_is_on_cpu_) host_wait(clock_of(*stream_), "an index on the CPU");
    if (touches_memory_) {
      for (auto& argument : arguments_) check_has_memory(argument.device);
      moment_ = launch(*stream_);
    }
    run_on_cpu();
    for (auto& argument : arguments_) {
      if (argument.use == Use::Write) follow_resizing(argument);
      if (touches_memory_) note_access(argument.device, argument.use, *stream_, moment_, name_);
    }
    for (size_t i = stack_.size() - op_.schema().returns().size(); i < stack_.size(); i++)
      map_tensors(stack_[i], [&](const Tensor& result) { return result_to_device(result); });
    if (needs_values_on_host()) host_wait(clock_of(*stream_), name_);
  }

 private:
  struct Argument {
    Tensor device, cpu;
    Use use;
  };

  struct StoragePair {
    c10::Storage device, cpu;
  };

  const c10::OperatorHandle& op_;
  torch::jit::Stack& stack_;
  const std::string name_;
  const bool is_indexing_ = name_ == "index" || name_ == "_index_put_impl_";
  bool touches_memory_ = name_ != "resize_" && name_ != "is_set_to";
  bool index_is_on_cpu_ = false, index_is_mask_ = false, knows_output_size_ = false;
  int device_ = -1;
  std::optional<c10::Stream> stream_;
  Moment moment_{};
  std::optional<at::Generator> generator_;
  std::vector<Argument> arguments_;
  std::vector<StoragePair> storages_;

  template <class Function>
  static void map_tensors(c10::IValue& value, Function function) {
    if (value.isTensor()) {
      if (value.toTensor().defined()) value = function(value.toTensor());
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      auto list = value.toList().copy();
      for (size_t i = 0; i < list.size(); i++) {
        c10::IValue item = list.get(i);
        map_tensors(item, function);
        list.set(i, item);
      }
      value = list;
    }
  }

  void arguments_to_cpu() {
    auto& formals = op_.schema().arguments();
    for (size_t i = 0; i < formals.size(); i++) {
      c10::IValue& value = stack_[stack_.size() - formals.size() + i];
      auto* alias = formals[i].alias_info();
      Use use = alias && alias->isWrite() ? Use::Write : Use::Read;
      if (alias && use == Use::Read) touches_memory_ = false;  // The operator makes a view.
      if (formals[i].name() == "output_size") knows_output_size_ = !value.isNone();
      if (value.isDevice() && value.toDevice().is_cuda()) {
        device_ = value.toDevice().index();
        value = c10::Device(c10::kCPU);
      } else if (value.isGenerator()) {
        generator_ = value.toGenerator();
        value = c10::IValue();
      }
      bool is_index = is_indexing_ && formals[i].name() == "indices";
      map_tensors(value, [&](const Tensor& x) { return argument_to_cpu(x, use, is_index); });
    }
  }

  Tensor argument_to_cpu(const Tensor& x, Use use, bool is_index) {
    index_is_mask_ |= is_index && x.is_cuda() && x.scalar_type() == c10::kBool;
    index_is_on_cpu_ |= is_index && !x.is_cuda();
    bool is_scalar = x.dim() == 0 && use == Use::Read;
    bool fits = x.is_cuda() ? device_ < 0 || device_ == x.get_device() : is_index || is_scalar;
    TORCH_CHECK(fits, "Expected all tensors to be on the same device, but found one on ", x.device(), " in ", name_);
    if (!x.is_cuda()) return x;
    device_ = x.get_device();
    for (auto& argument : arguments_) {
      if (!argument.device.is_same(x)) continue;
      if (use == Use::Write) argument.use = use;
      return argument.cpu;
    }
    auto same = [&](const StoragePair& pair) { return pair.device.is_alias_of(x.storage()); };
    auto pair = std::find_if(storages_.begin(), storages_.end(), same);
    if (pair == storages_.end()) pair = storages_.insert(pair, {x.storage(), cpu_alias(x.storage())});
    return arguments_.emplace_back(Argument{x, tensor_in(pair->cpu, x), use}).cpu;
  }

  void run_on_cpu() {
    at::AutoDispatchBelowADInplaceOrView no_autograd;
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    std::optional<DrawFrom> drawing;
    if (op_.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(generator_.value_or(default_generator(device_)));
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack_);
  }

  // A kernel may give its output another shape, and more memory.
  static void follow_resizing(const Argument& argument) {
    auto& [device, cpu, use] = argument;
    if (cpu.storage().data() != device.storage().data()) {
      c10::Storage grown = upload(cpu.storage());
      device.storage().set_data_ptr_noswap(std::move(grown.mutable_data_ptr()));
      device.storage().set_nbytes(grown.nbytes());
    }
    if (cpu.sizes() != device.sizes() || cpu.strides() != device.strides())
      device.unsafeGetTensorImpl()->set_sizes_and_strides(cpu.sizes(), cpu.strides(), cpu.storage_offset());
  }

  Tensor result_to_device(const Tensor& result) {
    for (auto& argument : arguments_)
      if (argument.cpu.is_same(result)) return argument.device;
    if (result._is_zerotensor()) {
      c10::DispatchKeySet keys({c10::DispatchKey::CUDA, c10::DispatchKey::ZeroTensor});
      return at::detail::empty_generic(result.sizes(), &device_allocator, keys, result.scalar_type(), std::nullopt);
    }
    for (auto& argument : arguments_) {
      if (!argument.cpu.storage().is_alias_of(result.storage())) continue;
      const Tensor& base = argument.device;
      auto view = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(base.storage()),
                                                           base.key_set(), result.dtype());
      view.unsafeGetTensorImpl()->set_sizes_and_strides(result.sizes(), result.strides(), result.storage_offset());
      return view;
    }
    Tensor fresh = tensor_in(upload(result.storage()), result);
    if (touches_memory_) note_access(fresh, Use::Write, *stream_, moment_, name_);
    return fresh;
  }

  // Whether the result is a number, or has a shape that depends on the values.
  bool needs_values_on_host() const {
    if (is_indexing_) return index_is_mask_ && !is_masked_fill();
    if (name_ == "masked_select") return true;
    return op_.hasTag(at::Tag::data_dependent_output) ||
           (op_.hasTag(at::Tag::dynamic_output_shape) && !knows_output_size_);
  }

  // `x[mask] = 0`: the only tensors on the device are `x` and the mask.
  bool is_masked_fill() const { return name_ != "index" && arguments_.size() == 2; }
};

inline void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) { KernelCall(op, *stack).run(); }

// The operators that deal in memory itself, and so have no CPU kernel to borrow.

inline c10::Device cuda_device(std::optional<c10::Device> device) {
  return c10::Device(c10::kCUDA, device_or_current(device ? device->index() : -1));
}

inline Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                    std::optional<c10::Device> device, std::optional<bool> pin,
                    std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard on_device(cuda_device(device));
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_generic(size, &device_allocator, keys, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                            std::optional<c10::Layout>, std::optional<c10::Device> device, std::optional<bool>) {
  c10::DeviceGuard on_device(cuda_device(device));
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, keys, c10::dtype_or_default(dtype));
}

inline void record_stream(Tensor& x, c10::Stream stream) {
  device_allocator.recordStream(x.storage().data_ptr(), stream);
}

inline void resize_storage(c10::StorageImpl& storage, size_t size) {
  c10::DeviceGuard on_device(storage.device());
  c10::DataPtr resized = device_allocator.allocate(size);
  if (size_t kept = std::min(size, storage.nbytes())) {
    launch(current_stream(current_device));
    std::memcpy(resized.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(size);
}

inline Tensor& set_storage_at(Tensor& x, c10::Storage storage, int64_t offset, c10::IntArrayRef size,
                              c10::IntArrayRef stride) {
  TORCH_CHECK(storage.device() == x.device(), "Attempted to set the storage of a tensor on device \"", x.device(),
              "\" to a storage on different device \"", storage.device(), "\"");
  auto* impl = x.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  if (stride.size() == size.size())
    impl->set_sizes_and_strides(size, stride);
  else
    impl->set_sizes_contiguous(size);
  if (x.numel() && range_of(x).end > storage.nbytes()) resize_storage(*storage.unsafeGetStorageImpl(), range_of(x).end);
  return x;
}

inline Tensor& set_storage(Tensor& x, c10::Storage storage) {
  return set_storage_at(x, storage, 0, {static_cast<int64_t>(storage.nbytes() / x.itemsize())}, {});
}

inline Tensor& set_tensor(Tensor& x, const Tensor& source) {
  return set_storage_at(x, source.storage(), source.storage_offset(), source.sizes(), source.strides());
}

inline Tensor& set_empty(Tensor& x) { return set_tensor(x, x.new_empty({0})); }

}  // namespace emulated
