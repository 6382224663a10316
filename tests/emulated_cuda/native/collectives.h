// NCCL's operations as messages, with NCCL's limits on what it takes.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "communicator.h"

namespace emulated {

using c10d::ReduceOp;
using Tensors = std::vector<Tensor>;

// Adds one rank's part of collectives to an operation.
class Collectives {
 public:
  Collectives(Operation& operation, int rank, int size) : operation_(operation), rank_(rank), size_(size) {}

  void send(const Tensor& x, int peer) { operation_.sends.push_back({peer, input(x), "a message", true}); }
  void receive(const Tensor& x, int peer) { operation_.receives.push_back({peer, output(x), "a message", true}); }

  void broadcast(const Tensor& x, int root) {
    if (rank_ != root) return from(root, output(x), "broadcast");
    Tensor source = input(x);
    for (int peer = 0; peer < size_; peer++)
      if (peer != root) to(peer, source, "broadcast");
  }

  void all_reduce(const Tensor& x, const ReduceOp& op) {
    Tensor source = input(x);
    for (int peer = 0; peer < size_; peer++) to(peer, source, label("all_reduce", x, op));
    reduce_into(output(x), op, label("all_reduce", x, op));
  }

  void reduce(const Tensor& x, const ReduceOp& op, int root) {
    to(root, input(x), label("reduce", x, op));
    if (rank_ == root) reduce_into(output(x), op, label("reduce", x, op));
  }

  void reduce_scatter(const Tensor& part, const Tensors& runs, const ReduceOp& op) {
    for (int peer = 0; peer < size_; peer++) to(peer, input(runs.at(peer)), label("reduce_scatter", part, op));
    reduce_into(output(part), op, label("reduce_scatter", part, op));
  }

  void all_gather(const Tensors& runs, const Tensor& part) { all_to_all(runs, Tensors(size_, part), "all_gather"); }

  // Either list may have only the root's tensor, at its place; the rest are undefined.
  void all_to_all(const Tensors& outputs, const Tensors& inputs, const std::string& name = "all_to_all") {
    for (size_t peer = 0; peer < inputs.size(); peer++)
      if (inputs[peer].defined()) to(peer, input(inputs[peer]), name);
    for (size_t peer = 0; peer < outputs.size(); peer++)
      if (outputs[peer].defined()) from(peer, output(outputs[peer]), name);
  }

  // A list for `all_to_all` that involves one peer.
  Tensors only(int peer, const Tensor& x) const {
    Tensors list(size_);
    list.at(peer) = x;
    return list;
  }

  // The runs of `whole`, one for each rank, which are as large as `part`.
  Tensors runs(const Tensor& whole, const Tensor& part) const {
    TORCH_CHECK_TYPE(whole.dtype() == part.dtype(), "output tensor must have the same type as input tensor");
    TORCH_CHECK_VALUE(whole.numel() == size_ * part.numel(), "the whole must be world_size times as large as a part");
    return flat(whole).split_with_sizes(std::vector<int64_t>(size_, part.numel()));
  }

  // The runs of `whole` that have `rows` rows, or equal runs if that is empty.
  Tensors runs(const Tensor& whole, const std::vector<int64_t>& rows) const {
    TORCH_CHECK_VALUE(whole.is_contiguous(), "Tensors must be contiguous");
    TORCH_CHECK(rows.empty() ? whole.size(0) % size_ == 0 : rows.size() == size_, "Split sizes do not fit the group");
    return whole.split_with_sizes(rows.empty() ? std::vector<int64_t>(size_, whole.size(0) / size_) : rows);
  }

 private:
  Operation& operation_;
  const int rank_, size_;

  static Tensor flat(const Tensor& x) {
    TORCH_CHECK_VALUE(x.is_cuda() && !x.is_sparse(), "Tensors must be CUDA and dense");
    TORCH_CHECK_VALUE(x.is_non_overlapping_and_dense(), "Tensors must be contiguous");
    TORCH_CHECK_TYPE(x.scalar_type() != c10::kShort && !c10::isBarebonesUnsignedType(x.scalar_type()),
                     "Input tensor data type is not supported for NCCL process group: ", x.scalar_type());
    check_has_memory(x);
    return x.as_strided({x.numel()}, {1});
  }

  Tensor input(const Tensor& x) { return cpu_alias(flat(operation_.inputs.emplace_back(x))); }
  Tensor output(const Tensor& x) { return cpu_alias(flat(operation_.outputs.emplace_back(x))); }
  void to(int peer, const Tensor& x, const std::string& label) { operation_.sends.push_back({peer, x, label}); }
  void from(int peer, const Tensor& x, const std::string& label) { operation_.receives.push_back({peer, x, label}); }

  static std::string label(const char* name, const Tensor& x, const ReduceOp& op) {
    TORCH_CHECK_VALUE(op.op_ <= ReduceOp::MAX || op.op_ == ReduceOp::PREMUL_SUM, "Cannot use bitwise ops with NCCL");
    TORCH_CHECK_TYPE(op.op_ != ReduceOp::AVG || x.scalar_type() != c10::kBool, "Cannot use AVG with boolean inputs");
    TORCH_CHECK_VALUE(!x.is_complex() || op.op_ <= ReduceOp::AVG, "NCCL can only add complex numbers");
    return c10::str(name, "(op ", static_cast<int>(op.op_), ", ", x.scalar_type(), ")");
  }

  void reduce_into(const Tensor& total, const ReduceOp& op, const std::string& label) {
    Tensors parts;
    for (int peer = 0; peer < size_; peer++) from(peer, parts.emplace_back(total.new_empty(total.sizes())), label);
    operation_.finish.push_back([=] { total.copy_(fold(parts, op)); });
  }

  // In the tensors' own precision, rounding at each step as a ring does. NCCL's max and min drop NaN.
  static Tensor fold(const Tensors& parts, const ReduceOp& op) {
    auto scaled = [&](const Tensor& part) {
      if (op.op_ != ReduceOp::PREMUL_SUM) return part;
      auto* factor = static_cast<c10d::PreMulSumSupplement*>(op.supplement_.get());
      if (factor->tensor_factor.defined()) return part.mul(cpu_alias(factor->tensor_factor));
      return part.mul(factor->double_factor);
    };
    Tensor total = scaled(parts[0]);
    for (size_t i = 1; i < parts.size(); i++) {
      switch (op.op_) {
        case ReduceOp::PRODUCT: total = total.mul(parts[i]); break;
        case ReduceOp::MIN: total = total.fmin(parts[i]); break;
        case ReduceOp::MAX: total = total.fmax(parts[i]); break;
        default: total = total.add(scaled(parts[i]));
      }
    }
    if (op.op_ != ReduceOp::AVG) return total;
    auto count = static_cast<int64_t>(parts.size());
    return c10::isIntegralType(total.scalar_type(), true) ? total.div(count, "trunc") : total.div(count);
  }
};

}  // namespace emulated
