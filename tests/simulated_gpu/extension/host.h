// Watches the host's own operators while a copy may still be using pinned memory.
#pragma once

#include "fallback.h"

namespace simulated_gpu {

inline void use_on_host(const std::string& name, const Tensor& tensor, bool written) {
  if (!tensor.is_cpu() || !tensor.has_storage() || !pinned.contains(tensor.data_ptr())) return;
  std::vector<Span> spans;
  add_spans(spans, tensor, written, /*pinned=*/true);
  for (const Span& span : spans) races.use_on_host(name, span);
}

inline void watch_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  if (!races.pinned_memory_is_in_use()) c10::impl::tls_set_dispatch_key_included(kWatchHost, false);
  const auto& arguments = op.schema().arguments();
  const std::string& name = op.schema().name();
  const bool with_device = keys.has_backend(c10::BackendComponent::PrivateUse1Bit);
  // Any other operator is made of these, and its parts come here in turn.
  const bool computes = op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || name == "aten::copy_";
  if (computes && !with_device) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      const bool written = is_written(arguments[i]);
      if (arguments[i].alias_info() && !written) continue;  // A view reads nothing.
      for (const Tensor& tensor : tensors_in({torch::jit::peek(*stack, i, arguments.size())})) {
        use_on_host(name, tensor, written);
      }
    }
  }
  // What the simulator does for a device operator is not the host's work.
  const c10::impl::ExcludeDispatchKeyGuard unwatched(with_device ? c10::DispatchKeySet(kWatchHost)
                                                                 : c10::DispatchKeySet());
  op.redispatchBoxed(keys.remove(kWatchHost), stack);
}

}  // namespace simulated_gpu
