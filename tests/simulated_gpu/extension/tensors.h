// The operators that handle a tensor's memory, which a CPU kernel cannot do for the device.
#pragma once

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>

#include "graphs.h"

namespace simulated_gpu {

using std::optional;

inline const c10::DispatchKeySet kDispatchKeys{c10::DispatchKey::PrivateUse1};

inline bool on_device(const Tensor& tensor) { return tensor.is_privateuseone(); }

// A CPU tensor over the same bytes. It keeps them alive, but not under capture: a graph holds only
// addresses.
inline Tensor host_view(const Tensor& tensor) {
  if (!on_device(tensor)) return tensor;
  const c10::Storage& bytes = tensor.storage();
  auto* owner = streams.is_capturing() ? nullptr : new c10::Storage(bytes);
  auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes.nbytes(),
                       c10::DataPtr(bytes.mutable_data(), owner, release, c10::kCPU),
                       c10::GetAllocator(c10::kCPU), /*resizable=*/true);
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  return view;
}

inline Tensor empty(c10::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>,
                    optional<at::Device>, optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &device_allocator, kDispatchKeys,
                                   c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                            optional<at::ScalarType> dtype, optional<at::Layout> = {},
                            optional<at::Device> = {}, optional<bool> = {}) {
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, kDispatchKeys,
                                           c10::dtype_or_default(dtype));
}

inline void launch_copy(const Tensor& source, const Tensor& target) {
  // Aliases, so that a graph keeps a host tensor's address even if the tensor is given another.
  Kernel kernel{"a copy", {}, [from = host_view(source).alias(), to = host_view(target).alias()] {
                  to.copy_(from);
                }};
  for (const Tensor* tensor : {&source, &target}) {
    const bool is_pinned = !on_device(*tensor) && pinned.contains(tensor->data_ptr());
    if (on_device(*tensor) || is_pinned) {
      add_spans(kernel.spans, *tensor, /*written=*/tensor == &target, is_pinned);
    }
  }
  launch(std::move(kernel));
}

inline void resize_storage(const c10::Storage& storage, size_t size) {
  c10::DataPtr data = device_allocator.allocate(size);
  if (const size_t kept = std::min(size, storage.nbytes())) {
    const auto* from = static_cast<const char*>(storage.data());
    auto* to = static_cast<char*>(data.get());
    launch({"a resize",
            {{from, from + kept, /*written=*/false}, {to, to + kept, /*written=*/true}},
            [=] { std::memcpy(to, from, kept); }});
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

inline void grow_storage_to_fit(const Tensor& tensor) {
  const size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
}

inline const Tensor& resize_(const Tensor& tensor, c10::IntArrayRef sizes,
                             optional<at::MemoryFormat> = {}) {
  if (tensor.sizes() != sizes) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    grow_storage_to_fit(tensor);
  }
  return tensor;
}

inline Tensor& set_storage_(Tensor& tensor, c10::Storage storage, int64_t offset,
                            c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  TORCH_CHECK(storage.device() == kDevice, "Attempted to set the storage of a tensor on ", kDevice,
              " to a storage on ", storage.device());
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  strides.empty() ? impl->set_sizes_contiguous(sizes) : impl->set_sizes_and_strides(sizes, strides);
  grow_storage_to_fit(tensor);
  return tensor;
}

inline Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (target.numel() == 0) return target;
  if (on_device(source) && on_device(target)) {
    // Only a plain memcpy launches no kernel.
    const bool plain = source.dtype() == target.dtype() && source.sizes() == target.sizes() &&
                       source.is_contiguous() && target.is_contiguous();
    if (!plain) check_kernel_launch();
    launch_copy(source, target);
  } else {
    // CUDA gathers a host tensor with gaps in a temporary one, which is not pinned.
    const Tensor& host = on_device(source) ? target : source;
    const bool asynchronous =
        non_blocking && host.is_non_overlapping_and_dense() && pinned.contains(host.data_ptr());
    auto count = on_device(target) ? count_copy_to_device : count_copy_to_host;
    count(target.nbytes(), /*blocking=*/!asynchronous);
    launch_copy(source, target);
    if (!asynchronous) streams.finish_launch();
  }
  return target;
}

}  // namespace simulated_gpu
