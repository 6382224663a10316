// Random numbers. As with CUDA, a generator's state is a seed and an offset, and its numbers are not the CPU's.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "memory.h"

namespace emulated {

class Generator : public c10::GeneratorImpl {
 public:
  explicit Generator(int device)
      : c10::GeneratorImpl(c10::Device(c10::kCUDA, device), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state_, "RNG state is wrong size");
    std::memcpy(&state_, bytes.data(), sizeof state_);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state_}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof state_);
    return bytes.getIntrusivePtr();
  }

  // The seed from which the CPU draws one kernel's numbers.
  uint64_t next_kernel_seed() {
    state_.offset += 4;
    return std::hash<std::string_view>()({reinterpret_cast<const char*>(&state_), sizeof state_});
  }

 private:
  struct {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  } state_;

  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->state_ = state_;
    return copy;
  }
};

inline const at::Generator& default_generator(int device) {
  static auto& generators = immortal<std::map<int, at::Generator>>();
  Lock lock(state_mutex);
  auto [entry, is_new] = generators.try_emplace(device_or_current(device));
  if (is_new) (entry->second = at::make_generator<Generator>(entry->first)).seed();
  return entry->second;
}

// While this lives, the CPU's default generator draws for a device's. Not every CPU kernel takes a generator.
class DrawFrom {
 public:
  explicit DrawFrom(at::Generator source) {
    TORCH_CHECK(source.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
                source.device().type(), "'");
    cpu_.set_current_seed(source.get<Generator>()->next_kernel_seed());
  }

  ~DrawFrom() { cpu_.unsafeGetGeneratorImpl()->set_state(*saved_); }

 private:
  at::Generator cpu_ = at::detail::getDefaultCPUGenerator();
  c10::intrusive_ptr<c10::TensorImpl> saved_ = cpu_.unsafeGetGeneratorImpl()->get_state();
};

}  // namespace emulated
