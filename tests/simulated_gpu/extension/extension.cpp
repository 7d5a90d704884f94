// Registers the simulated GPU with torch, and gives Python its state.
//
// The parts are headers, so that the compiler reads torch's own headers only once.

#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "host.h"

namespace simulated_gpu {

C10_REGISTER_GUARD_IMPL(PrivateUse1, DeviceGuard);

static int64_t launch_from_python(std::string name, Tensors reads, Tensors writes) {
  check_kernel_launch();
  Kernel kernel{std::move(name)};
  for (const Tensor& tensor : reads) add_spans(kernel.spans, tensor, /*written=*/false);
  for (const Tensor& tensor : writes) add_spans(kernel.spans, tensor, /*written=*/true);
  return launch(std::move(kernel));
}

static void refuse_under_capture(std::string what) {
  if (streams.is_capturing()) streams.refuse(what);
}

// Whatever can throw is an operator, since ctypes cannot pass an exception on.
TORCH_LIBRARY(simulated_gpu, m) {
  c10::SetAllocator(kDeviceType, &device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  m.def("host_view", host_view);
  m.def("use_generator", [](at::Generator generator) { device_generator = generator; });
  m.def("launch", launch_from_python);
  m.def("refuse_under_capture", refuse_under_capture);
  m.def("read_on_host", [](std::string name, Tensor tensor) { use_on_host(name, tensor, false); });
  m.def("synchronize", [] { streams.synchronize_device(); });
  m.def("begin_capture", begin_capture);
  m.def("end_capture", end_capture);
  m.def("begin_replay", begin_replay);
  m.def("replay_from", replay_from);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&watch_host>());
}

// torch allows `parameter.data = tensor` between the CPU and CUDA, and `Module.to` relies on it.
static bool can_swap_data(const Tensor& a, const Tensor& b) { return !a.is_meta() && !b.is_meta(); }

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", can_swap_data);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", can_swap_data);
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize_);
  m.impl("set_.source_Storage_storage_offset", set_storage_);
  m.impl("_copy_from", copy_from);
  m.impl("record_stream", [](Tensor& tensor, c10::Stream stream) {
    caching_allocator.record_stream(tensor.storage().mutable_data(), stream.id());
  });

  // These only change a tensor's description, and work for any device.
  m.impl("set_.source_Storage", at::native::set_);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("is_set_to", at::native::is_set_to);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);

  // CUDA has a kernel for each of these. torch's generic version, which would come before the
  // fallback, allocates more, copies indices twice, or is missing.
  for (const char* name : {"native_layer_norm", "native_group_norm", "silu_backward",
                           "index.Tensor", "convolution", "convolution_backward"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

// Autocast, from the lists of operators that CUDA's own is made from.
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
#define IN_HALF(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define IN_FP32(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define TO_FP32(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define IN_WIDEST(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_LOWER_PRECISION_FP(IN_HALF)
  AT_FORALL_FP32(IN_FP32)
  AT_FORALL_FP32_SET_OPT_DTYPE(TO_FP32)
  AT_FORALL_PROMOTE(IN_WIDEST)
}

// For ctypes.
extern "C" {
Memory* gpu_memory() { return &caching_allocator.memory; }
Copies* gpu_copies() { return &copies; }
int* gpu_last_error() { return &last_error; }
void gpu_empty_cache() { caching_allocator.empty_cache(); }
int64_t* gpu_waits() { return &streams.waits; }
int gpu_current_stream() { return current_stream; }
void gpu_set_stream(int stream) { current_stream = stream; }
bool gpu_is_capturing() { return streams.is_capturing(); }
void gpu_destroy_graph(int number) { destroy_graph(number); }
void gpu_release_pool(int pool) { caching_allocator.release_pool(pool); }
void gpu_pin(void* start, size_t size) { pinned.add(start, size); }
bool gpu_unpin(void* start) { return pinned.remove(start); }

void gpu_reset() {
  streams.reset();
  caching_allocator.reset();
  generator_expects_capture = false;
}
}

}  // namespace simulated_gpu
