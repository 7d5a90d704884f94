// Every other operator: its CPU kernel, run on the device's memory under CUDA's rules.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>
#include <string>
#include <vector>

#include "tensors.h"

namespace simulated_gpu {

using Names = const std::set<std::string>;

// These accept indices on the CPU, and copy them to the device.
inline Names kIndexing{"aten::index", "aten::_index_put_impl_"};
// The host waits for these, since it needs their result, or the result's size.
inline Names kSynchronizing{
    "aten::_local_scalar_dense", "aten::equal",    "aten::nonzero",    "aten::masked_select",
    "aten::_unique",             "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive",
    "aten::bincount"};
// Tensor cores add up half-precision products in fp32. So do we, which on a CPU without
// half-precision instructions is also many times faster than torch's own kernel.
inline Names kMatrixProducts{
    "aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::addmv"};

// The device's random state. Python owns it, and hands it over once.
inline at::Generator& device_generator = *new at::Generator;

// Lends the device's random state to the CPU's default generator. Passing a generator to the
// kernel would not do, since some, such as dropout's, take none.
class DeviceRandomness {
 public:
  DeviceRandomness() { swap(); }
  ~DeviceRandomness() { swap(); }

 private:
  static void swap() {
    at::Generator host_generator = at::detail::getDefaultCPUGenerator();
    const Tensor host_state = host_generator.get_state();
    host_generator.set_state(device_generator.get_state());
    device_generator.set_state(host_state);
  }
};

// Applies `change` to each defined tensor in an argument or a result.
template <typename Change>
void map_tensors(c10::IValue& value, Change change) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = change(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.get(i);
      map_tensors(item, change);
      list.set(i, std::move(item));
    }
    value = std::move(list);
  }
}

using torch::jit::Stack;

inline void multiply_in_fp32(const c10::OperatorHandle& op, Stack& stack) {
  // torch turns every form of a product into the one whose last argument is `out`.
  const Tensor out = stack.back().toTensor();
  for (size_t i = 0; i + 1 < stack.size(); ++i) {
    map_tensors(stack[i], [](const Tensor& tensor) { return tensor.to(at::kFloat); });
  }
  stack.back() = at::empty({0}, at::kFloat);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  const Tensor& product = stack.back().toTensor();
  stack.back() = out.resize_as_(product).copy_(product);
}

// Takes arguments on the CPU, and gives the results.
inline Stack compute(const c10::OperatorHandle& op, Stack stack) {
  optional<DeviceRandomness> randomness;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) randomness.emplace();
  if (kMatrixProducts.count(op.schema().name()) && op.schema().overload_name() == "out" &&
      at::isReducedFloatingType(stack.back().toTensor().scalar_type())) {
    multiply_in_fp32(op, stack);
  } else {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  }
  return stack;
}

inline Tensors tensors_in(Stack stack) {
  Tensors found;
  for (c10::IValue& value : stack) {
    map_tensors(value, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  }
  return found;
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// One call of an operator, from the device's tensors to the CPU's and back.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack arguments)
      : op_(op), name_(op.schema().name()), arguments_(std::move(arguments)) {
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (arguments_[i].isDevice()) arguments_[i] = c10::Device(c10::kCPU);
      map_tensors(arguments_[i], [&](const Tensor& tensor) {
        admit(tensor, op.schema().arguments()[i]);
        return tensor;
      });
    }
    if (name_ != "aten::_local_scalar_dense") check_kernel_launch();
    if (reads_a_value()) count_read(name_);
    if (op.hasTag(at::Tag::nondeterministic_seeded)) use_generator();
  }

  Stack run() {
    Stack results = compute(op_, on_host(host_view));
    adopt(results, [](const Tensor& device, const Tensor& host) { host_view(device).copy_(host); });
    launch(kernel());
    if (reads_a_value()) streams.finish_launch();
    return results;
  }

  Stack record() {
    Stack results = results_without_values();
    const Tensors outputs = tensors_in(results);

    Kernel recorded = kernel();
    Tensors targets;
    for (const Tensor& output : outputs) {
      targets.push_back(operand_of(output) ? Tensor() : host_view(output));
    }
    recorded.run = [op = op_, arguments = on_host(host_view), targets] {
      const Tensors values = tensors_in(compute(op, arguments));
      for (size_t i = 0; i < targets.size(); ++i) {
        if (targets[i].defined()) targets[i].copy_(values[i]);
      }
    };
    launch(std::move(recorded));
    return results;
  }

 private:
  struct Operand {
    Tensor device, host;
    bool written;
  };

  // Kernels tell an in-place call by getting the same tensor twice, so each is listed once.
  Operand* operand_of(const Tensor& tensor) {
    auto found = places_.find(tensor.unsafeGetTensorImpl());
    return found == places_.end() ? nullptr : &operands_[found->second];
  }

  void admit(const Tensor& tensor, const c10::Argument& argument) {
    const bool written = is_written(argument);
    const bool index = argument.name() == "indices" && kIndexing.count(name_);
    if (!on_device(tensor)) {
      // CUDA takes a CPU scalar by value, but a fused optimizer reads its steps on the device.
      const bool scalar = tensor.dim() == 0 && !written && !name_.starts_with("aten::_fused_");
      TORCH_CHECK(scalar || index || argument.name() == "lr",
                  "Expected all tensors to be on the same device, but ", name_, " got ",
                  argument.name(), " on ", tensor.device(), " and other tensors on ", kDevice);
      if (index) count_copy_to_device(tensor.nbytes(), /*blocking=*/true);
      return;
    }
    // A mask becomes indices, and the host must learn how many.
    if (index && tensor.scalar_type() == at::kBool) count_read("indexing with a mask");
    if (name_ == "aten::masked_fill_" && argument.name() == "value") count_read(name_);
    TORCH_CHECK(!kMatrixProducts.count(name_) || operands_.empty() ||
                    operands_[0].device.dtype() == tensor.dtype(),
                name_, " expected its operands to have the same dtype");
    // CUDA's fused optimizers read these through a pointer to float.
    const bool read_as_float = argument.name() == "lr" || argument.name() == "state_steps";
    TORCH_CHECK(!read_as_float || tensor.scalar_type() == at::kFloat, name_, " expected ",
                argument.name(), " to be Float but found ", tensor.scalar_type());

    if (Operand* operand = operand_of(tensor)) {
      operand->written |= written;
    } else {
      places_[tensor.unsafeGetTensorImpl()] = operands_.size();
      operands_.push_back({tensor, {}, written});
    }
  }

  bool reads_a_value() const {
    if (name_ == "aten::repeat_interleave") return arguments_.back().isNone();  // `output_size`
    return kSynchronizing.count(name_);
  }

  // The arguments, with `convert` of each device tensor in its place.
  Stack on_host(const std::function<Tensor(const Tensor&)>& convert) {
    for (Operand& operand : operands_) operand.host = convert(operand.device);
    Stack stack = arguments_;
    for (c10::IValue& value : stack) {
      map_tensors(value, [&](const Tensor& tensor) {
        if (on_device(tensor)) return operand_of(tensor)->host;
        if (!streams.is_capturing()) return tensor;
        // A graph keeps the value that a CPU scalar has now.
        Tensor copy = tensor.clone();
        if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
          copy.unsafeGetTensorImpl()->set_wrapped_number(true);
        }
        return copy;
      });
    }
    return stack;
  }

  // Puts device tensors in place of the CPU's results, and resizes an `out` as the kernel did.
  void adopt(Stack& results, void (*fill)(const Tensor& device, const Tensor& host)) {
    for (const auto& [device, host, written] : operands_) {
      const bool moved = !streams.is_capturing() && host.data_ptr() != device.data_ptr();
      if (!written || (!moved && host.sizes() == device.sizes())) continue;
      const Tensor values = moved ? host : host.clone();
      fill(resize_(device, host.sizes()), values);
    }
    for (c10::IValue& value : results) {
      map_tensors(value, [&](const Tensor& result) {
        for (const Operand& operand : operands_) {
          if (operand.host.is_same(result)) return operand.device;
        }
        created_.push_back(empty_strided(result.sizes(), result.strides(), result.scalar_type()));
        fill(created_.back(), result);
        return created_.back();
      });
    }
  }

  Kernel kernel() const {
    Kernel kernel{name_};
    for (const Operand& operand : operands_) {
      add_spans(kernel.spans, operand.device, operand.written);
    }
    for (const Tensor& tensor : created_) add_spans(kernel.spans, tensor, /*written=*/true);
    return kernel;
  }

  // Most operators arrive with their outputs allocated. The rest show their shapes on stand-ins.
  Stack results_without_values() {
    if (optional<Stack> results = allocated_results()) return *results;
    const Tensor random_state = device_generator.get_state();
    auto compute_on = [&](int filler) {
      return compute(op_, on_host([&](const Tensor& tensor) { return stand_in(tensor, filler); }));
    };
    Stack results;
    try {
      results = compute_on(0);  // A valid index.
    } catch (const c10::Error&) {
      results = compute_on(1);  // A valid divisor, or weight to sample by.
    }
    device_generator.set_state(random_state);
    adopt(results, [](const Tensor&, const Tensor&) {});
    return results;
  }

  optional<Stack> allocated_results() const {
    for (const Operand& operand : operands_) {
      if (operand.written && operand.device.numel() == 0) return {};
    }
    Stack results;
    const auto& arguments = op_.schema().arguments();
    for (const c10::Argument& result : op_.schema().returns()) {
      auto same = std::find_if(arguments.begin(), arguments.end(), [&](const auto& argument) {
        return is_written(result) && is_written(argument) &&
               *argument.alias_info() == *result.alias_info();
      });
      if (same == arguments.end()) return {};
      results.push_back(arguments_[same - arguments.begin()]);
    }
    return results;
  }

  Tensor stand_in(const Tensor& tensor, int filler) {
    // Reading a large table of floats does no harm. Small ones, such as batch norm's running
    // statistics, can be written though the schema does not say so.
    if (tensor.is_floating_point() && tensor.nbytes() > MiB && !operand_of(tensor)->written) {
      return host_view(tensor);
    }
    const int64_t extent = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), 1);
    return at::full({extent}, filler, tensor.scalar_type())
        .as_strided(tensor.sizes(), tensor.strides());
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  Stack arguments_;
  std::vector<Operand> operands_;
  std::map<const c10::TensorImpl*, size_t> places_;
  Tensors created_;
};

inline void run_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  Call call(op, torch::jit::pop(*stack, op.schema().arguments().size()));
  for (c10::IValue& result : streams.is_capturing() ? call.record() : call.run()) {
    stack->push_back(std::move(result));
  }
}

}  // namespace simulated_gpu
