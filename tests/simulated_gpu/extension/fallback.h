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
inline Names kMatrixProducts{"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"};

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

// One call of an operator, from the device's tensors to the CPU's and back.
class Launch {
 public:
  explicit Launch(const c10::FunctionSchema& schema) : name_(schema.name()) {}

  Tensor to_host(const Tensor& tensor, const c10::Argument& argument) {
    const bool written = argument.alias_info() && argument.alias_info()->isWrite();
    const bool index = argument.name() == "indices" && kIndexing.count(name_);
    if (!on_device(tensor)) {
      // CUDA takes a CPU scalar by value, but a fused optimizer reads its steps on the device.
      const bool scalar = tensor.dim() == 0 && !written && !name_.starts_with("aten::_fused_");
      TORCH_CHECK(scalar || index || argument.name() == "lr",
                  "Expected all tensors to be on the same device, but ", name_, " got ",
                  argument.name(), " on ", tensor.device(), " and other tensors on ", kDevice);
      if (index) count_copy_to_device(tensor.nbytes(), /*blocking=*/true);
      return tensor;
    }
    // A mask becomes indices, and the host must learn how many.
    if (index && tensor.scalar_type() == at::kBool) count_copy_to_host(8, /*blocking=*/true);

    // Kernels tell an in-place call by getting the same tensor twice.
    for (Operand& operand : operands_) {
      if (!operand.device.is_same(tensor)) continue;
      operand.written |= written;
      return operand.host;
    }
    Tensor host = host_view(tensor);
    if (kMatrixProducts.count(name_)) {
      TORCH_CHECK(operands_.empty() || operands_[0].device.dtype() == tensor.dtype(), name_,
                  " expected its operands to have the same dtype");
      if (at::isReducedFloatingType(host.scalar_type())) host = host.to(at::kFloat);
    }
    operands_.push_back({tensor, host, written});
    return host;
  }

  // For an output that the kernel resized, or that it wrote in fp32.
  void write_back() {
    for (const auto& [device, host, written] : operands_) {
      const bool in_place = host.data_ptr() == device.data_ptr() && host.sizes() == device.sizes();
      if (!written || in_place) continue;
      const Tensor values = host.data_ptr() == device.data_ptr() ? host.clone() : host;
      host_view(resize_(device, host.sizes())).copy_(values);
    }
  }

  Tensor to_device(const Tensor& result) {
    for (const Operand& operand : operands_) {
      if (operand.host.is_same(result)) return operand.device;
    }
    Tensor copy = empty_strided(result.sizes(), result.strides(), result.scalar_type());
    host_view(copy).copy_(result);
    return copy;
  }

 private:
  struct Operand {
    Tensor device, host;
    bool written;
  };

  const std::string& name_;
  std::vector<Operand> operands_;
};

inline void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const size_t first = stack->size() - schema.arguments().size();
  Launch launch(schema);
  for (size_t i = first; i < stack->size(); ++i) {
    c10::IValue& value = (*stack)[i];
    const c10::Argument& argument = schema.arguments()[i - first];
    if (value.isDevice()) value = c10::Device(c10::kCPU);
    map_tensors(value, [&](const Tensor& tensor) { return launch.to_host(tensor, argument); });
  }
  if (schema.name() != "aten::_local_scalar_dense") check_kernel_launch();
  if (kSynchronizing.count(schema.name())) count_copy_to_host(8, /*blocking=*/true);

  {
    optional<DeviceRandomness> randomness;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) randomness.emplace();
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }

  launch.write_back();
  for (size_t i = first; i < stack->size(); ++i) {
    map_tensors((*stack)[i], [&](const Tensor& result) { return launch.to_device(result); });
  }
}

}  // namespace simulated_gpu
