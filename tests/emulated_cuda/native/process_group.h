// ProcessGroupNCCL, with its rules for streams and for the lifetime of tensors.
//
// - An asynchronous call runs on the communicator's stream, after what the current stream has queued. Its work holds
//   the tensors until `wait`, which orders the current stream after it and does not block the host.
// - The tensor of a `send` or `recv` is also recorded on that stream, as by `record_stream`.
// - A call that is not asynchronous runs on the current stream, and has no work.
// - A communicator connects at its first use, which blocks until its ranks have all come.
// - A `send` or `recv` outside a batch gets a communicator for its two ranks, unless the group was connected eagerly.
#pragma once

#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "collectives.h"
#include "host.h"

namespace emulated {

class Work : public c10d::Work {
 public:
  Work(const Operation& operation, c10::Stream stream, Clock end)
      : stream_(stream), end_(std::move(end)), blocks_host_(operation.name == "barrier"), held_(operation.inputs),
        outputs_(operation.outputs) {
    held_.insert(held_.end(), outputs_.begin(), outputs_.end());
  }

  // PyTorch's watchdog keeps the tensors of a work that nobody waits for until it has ended.
  ~Work() override { record_tensors(); }

  void record_tensors() {
    for (auto& x : held_) device_allocator.recordStream(x.storage().data_ptr(), stream_);
  }

  void synchronize() override {
    order_after(current_stream(stream_.device_index()), end_);
    held_.clear();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    if (blocks_host_ || timeout != kNoTimeout) host_wait(end_, "waiting for NCCL");
    return true;
  }

  bool isCompleted() override { return poll(end_, launches_then_); }
  Tensors result() override { return outputs_; }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    c10::StreamGuard on_stream(stream_);
    std::vector<c10::Device> devices{stream_.device()};
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
    future->markCompleted(outputs_);
    return future;
  }

 private:
  const c10::Stream stream_;
  const Clock end_;
  const int64_t launches_then_ = launches;
  const bool blocks_host_;
  Tensors held_, outputs_;
};

class ProcessGroupNccl : public c10d::Backend {
  using WorkPointer = c10::intrusive_ptr<c10d::Work>;
  using StorePointer = c10::intrusive_ptr<c10d::Store>;
  using TensorLists = std::vector<Tensors>;
  using Sizes = std::vector<int64_t>;

 public:
  ProcessGroupNccl(StorePointer store, int rank, int size, std::chrono::milliseconds timeout)
      : Backend(rank, size), store_(std::move(store)), options_(c10::make_intrusive<Options>("nccl", timeout)) {}

  ~ProcessGroupNccl() override { abort(); }

  const std::string getBackendName() const override { return "nccl"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override { options_->timeout = timeout; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return sequence_; }
  bool supportsCoalescing() const override { return true; }
  bool supportsSplitting() const override { return true; }

  c10::intrusive_ptr<Backend> split(const StorePointer& store, const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& options) override {
    auto place = std::ranges::find(ranks, rank_);
    if (place == ranks.end()) return nullptr;
    return c10::make_intrusive<ProcessGroupNccl>(store, place - ranks.begin(), ranks.size(), options->timeout);
  }

  void eagerConnectSingleDevice(at::Device device) override {
    communicator(device_or_current(device.index()));
    is_eager_ = true;
  }

  void shutdown() override {
    for (auto& [key, communicator] : communicators_) communicator->destroy();
  }

  void abort() override {
    for (auto& [key, communicator] : communicators_) communicator->abort();
  }

  void startCoalescing() override { batch_.emplace(Operation{"batch"}); }

  WorkPointer endCoalescing() override {
    Operation batch = *std::exchange(batch_, std::nullopt);
    if (batch.inputs.empty() && batch.outputs.empty()) return nullptr;
    return launch(batch, communicator(device_of(batch)), true);
  }

  WorkPointer send(Tensors& tensors, int to, int) override {
    return message("send", tensors.at(0), to, &Collectives::send);
  }

  WorkPointer recv(Tensors& tensors, int from, int) override {
    return message("recv", tensors.at(0), from, &Collectives::receive);
  }

  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return call("broadcast", options, [&](Collectives add) { add.broadcast(tensors.at(0), options.rootRank); });
  }

  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return call("all_reduce", options, [&](Collectives add) {
      for (auto& x : of_one_dtype(tensors)) add.all_reduce(x, options.reduceOp);
    });
  }

  WorkPointer allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }

  WorkPointer reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return call("reduce", options,
                [&](Collectives add) { add.reduce(tensors.at(0), options.reduceOp, options.rootRank); });
  }

  WorkPointer allgather(TensorLists& runs, Tensors& parts, const c10d::AllgatherOptions& options) override {
    return call("all_gather", options, [&](Collectives add) { add.all_gather(runs.at(0), parts.at(0)); });
  }

  WorkPointer _allgather_base(Tensor& whole, Tensor& part, const c10d::AllgatherOptions& options) override {
    return call("all_gather", options, [&](Collectives add) { add.all_gather(add.runs(whole, part), part); });
  }

  WorkPointer allgather_into_tensor_coalesced(Tensors& wholes, Tensors& parts,
                                              const c10d::AllgatherOptions& options) override {
    return call("all_gather", options, [&](Collectives add) {
      for (size_t i = 0; i < parts.size(); i++) add.all_gather(add.runs(wholes.at(i), parts[i]), parts[i]);
    });
  }

  WorkPointer reduce_scatter(Tensors& parts, TensorLists& runs, const c10d::ReduceScatterOptions& options) override {
    return call("reduce_scatter", options,
                [&](Collectives add) { add.reduce_scatter(parts.at(0), runs.at(0), options.reduceOp); });
  }

  WorkPointer _reduce_scatter_base(Tensor& part, Tensor& whole, const c10d::ReduceScatterOptions& options) override {
    return call("reduce_scatter", options,
                [&](Collectives add) { add.reduce_scatter(part, add.runs(whole, part), options.reduceOp); });
  }

  WorkPointer reduce_scatter_tensor_coalesced(Tensors& parts, Tensors& wholes,
                                              const c10d::ReduceScatterOptions& options) override {
    return call("reduce_scatter", options, [&](Collectives add) {
      for (size_t i = 0; i < of_one_dtype(parts).size(); i++)
        add.reduce_scatter(parts[i], add.runs(wholes.at(i), parts[i]), options.reduceOp);
    });
  }

  WorkPointer alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    return call("all_to_all", options, [&](Collectives add) { add.all_to_all(outputs, inputs); });
  }

  WorkPointer alltoall_base(Tensor& output, Tensor& input, Sizes& output_rows, Sizes& input_rows,
                            const c10d::AllToAllOptions& options) override {
    return call("all_to_all", options,
                [&](Collectives add) { add.all_to_all(add.runs(output, output_rows), add.runs(input, input_rows)); });
  }

  WorkPointer gather(TensorLists& runs, Tensors& parts, const c10d::GatherOptions& options) override {
    return call("gather", options, [&](Collectives add) {
      add.all_to_all(rank_ == options.rootRank ? runs.at(0) : Tensors(), add.only(options.rootRank, parts.at(0)));
    });
  }

  WorkPointer scatter(Tensors& parts, TensorLists& runs, const c10d::ScatterOptions& options) override {
    return call("scatter", options, [&](Collectives add) {
      add.all_to_all(add.only(options.rootRank, parts.at(0)), rank_ == options.rootRank ? runs.at(0) : Tensors());
    });
  }

  WorkPointer barrier(const c10d::BarrierOptions& options) override {
    int device = rank_ % kDevices;  // PyTorch's guess, when nothing tells it better.
    if (!options.device_ids.empty())
      device = options.device_ids[0];
    else if (getBoundDeviceId())
      device = getBoundDeviceId()->index();
    else if (!communicators_.empty())
      device = communicators_.begin()->second->stream.device_index();
    Tensor token = at::zeros({1}, c10::Device(c10::kCUDA, device));
    auto work = call("barrier", options, [&](Collectives add) { add.all_reduce(token, ReduceOp::SUM); });
    if (!work) host_wait(clock_of(current_stream(device)), "waiting for NCCL");
    return work;
  }

 private:
  const StorePointer store_;
  const c10::intrusive_ptr<Options> options_;
  std::map<std::string, std::shared_ptr<Communicator>> communicators_;
  std::optional<Operation> batch_;
  uint64_t sequence_ = 0;
  bool is_eager_ = false;

  static const Tensors& of_one_dtype(const Tensors& tensors) {
    for (auto& x : tensors) TORCH_CHECK_TYPE(x.dtype() == tensors[0].dtype(), "Tensors must have identical type");
    return tensors;
  }

  static int device_of(const Operation& operation) {
    std::set<int> devices;
    for (auto* tensors : {&operation.inputs, &operation.outputs})
      for (auto& x : *tensors) devices.insert(x.get_device());
    TORCH_CHECK_VALUE(devices.size() == 1, "Expected the tensors of an NCCL call to be on one device");
    return *devices.begin();
  }

  Communicator& communicator(int device) { return connected("all", rank_, size_, device); }

  Communicator& connected(const std::string& key, int rank, int size, int device) {
    if (!communicators_.count(key)) {
      c10d::PrefixStore store(key, store_);
      communicators_.emplace(key, std::make_shared<Communicator>(store, rank, size, device, options_->timeout));
    }
    Communicator& found = *communicators_.at(key);
    TORCH_CHECK_WITH(DistBackendError, found.stream.device_index() == device, "Tensor found on device cuda:", device,
                     " but the communicator is on ", found.stream.device());
    return found;
  }

  template <class CallOptions, class Describe>
  WorkPointer call(const char* name, const CallOptions& options, Describe describe) {
    at::AutoDispatchBelowADInplaceOrView no_autograd;
    Operation operation{name};
    describe(Collectives(batch_ ? *batch_ : operation, rank_, size_));
    return batch_ ? nullptr : launch(operation, communicator(device_of(operation)), options.asyncOp);
  }

  WorkPointer message(const char* name, const Tensor& x, int peer, void (Collectives::*add)(const Tensor&, int)) {
    if (batch_ || is_eager_)
      return call(name, c10d::AllToAllOptions(), [&](Collectives collectives) { (collectives.*add)(x, peer); });
    at::AutoDispatchBelowADInplaceOrView no_autograd;
    int side = rank_ > peer;
    Operation operation{name};
    (Collectives(operation, side, 2).*add)(x, 1 - side);
    std::string pair = c10::str(std::min(rank_, peer), ":", std::max(rank_, peer));
    return launch(operation, connected(pair, side, 2, x.get_device()), true);
  }

  WorkPointer launch(const Operation& operation, Communicator& communicator, bool is_async) {
    sequence_++;
    c10::Stream current = current_stream(communicator.stream.device_index());
    if (!is_async) {
      communicator.launch(operation, current);
      return nullptr;
    }
    order_after(communicator.stream, clock_of(current));
    Clock end = communicator.launch(operation, communicator.stream);
    auto work = c10::make_intrusive<Work>(operation, communicator.stream, end);
    if (operation.name == "send" || operation.name == "recv") work->record_tensors();
    return work;
  }
};

}  // namespace emulated
