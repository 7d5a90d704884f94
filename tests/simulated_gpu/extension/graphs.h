// Launching a kernel: it runs at once, or joins the graph that its stream is being captured into.
#pragma once

#include <ATen/ATen.h>

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "device.h"

namespace simulated_gpu {

using at::Tensor;
using Tensors = std::vector<Tensor>;

// A dispatch key that torch leaves free. While it is on, host.h sees the thread's operators.
constexpr auto kWatchHost = c10::DispatchKey::TESTING_ONLY_GenericMode;

// Adds each unbroken run of the tensor's bytes. Too many runs are taken as one, gaps included.
inline void add_spans(std::vector<Span>& spans, const Tensor& tensor, bool written,
                      bool pinned = false) {
  if (tensor.numel() == 0) return;
  const auto* start = static_cast<const char*>(tensor.data_ptr());
  if (tensor.is_non_overlapping_and_dense()) {
    return spans.push_back({start, start + tensor.nbytes(), written, pinned});
  }
  constexpr size_t kMostRuns = 16;
  std::multimap<int64_t, int64_t> sizes;  // By their strides, in bytes.
  for (int64_t i = 0; i < tensor.dim(); ++i) {
    sizes.emplace(tensor.stride(i) * tensor.itemsize(), tensor.size(i));
  }
  int64_t length = tensor.itemsize();
  std::vector<const char*> starts{start};
  for (const auto& [stride, size] : sizes) {
    const size_t runs = starts.size();
    if (stride <= length || runs * size > kMostRuns) {
      length += stride * (size - 1);
    } else {
      for (size_t i = runs; i < runs * size; ++i) starts.push_back(starts[i - runs] + stride);
    }
  }
  for (const char* first : starts) spans.push_back({first, first + length, written, pinned});
}

struct Kernel {
  std::string name;
  std::vector<Span> spans;
  std::function<void()> run;  // Empty for a kernel that Python runs.
};

inline void execute(const Kernel& kernel, const Clock& known) {
  races.launch(kernel.name, kernel.spans, current_stream, known);
  if (races.pinned_memory_is_in_use()) c10::impl::tls_set_dispatch_key_included(kWatchHost, true);
  const c10::impl::ExcludeDispatchKeyGuard unwatched(kWatchHost);
  if (kernel.run) kernel.run();
}

struct Graph {
  std::vector<Kernel> kernels;
  std::set<int64_t> segments;  // Those that its kernels point into.
  bool draws_random_numbers = false;
};
inline std::map<int64_t, Graph>& graphs = *new std::map<int64_t, Graph>;

// As in torch 2.11, a capture sets this, and only a capture that ends well clears it.
inline bool generator_expects_capture = false;

inline void use_generator() {
  if (streams.is_capturing()) {
    graphs.at(streams.capture->number).draws_random_numbers = true;
  } else {
    TORCH_CHECK(!generator_expects_capture,
                "Offset increment outside graph capture encountered unexpectedly.");
  }
}

// Returns the kernel's place in the graph under capture, and else -1.
inline int64_t launch(Kernel kernel) {
  const Clock known = streams.launch();
  if (!streams.is_capturing()) {
    execute(kernel, known);
    return -1;
  }
  Graph& graph = graphs.at(streams.capture->number);
  for (const Span& span : kernel.spans) {
    if (!span.pinned) graph.segments.insert(caching_allocator.segment_of(span.start));
  }
  graph.kernels.push_back(std::move(kernel));
  return graph.kernels.size() - 1;
}

inline void begin_capture(int64_t number, int64_t pool, int64_t mode) {
  TORCH_CHECK(!streams.capture, "The simulated GPU captures one graph at a time.");
  TORCH_CHECK(current_stream != kDefaultStream,
              "CUDA graphs must be captured on a non-default stream.");
  caching_allocator.retain_pool(pool);
  graphs[number] = {};
  generator_expects_capture = true;
  streams.begin_capture(number, pool, static_cast<CaptureMode>(mode));
}

inline void end_capture(int64_t number) {
  TORCH_CHECK(streams.capture && streams.capture->number == number,
              "This graph is not being captured.");
  TORCH_CHECK(streams.capture->origin == current_stream,
              "Capture must end on the same stream it began on.");
  streams.end_capture();
  generator_expects_capture = false;
}

inline void destroy_graph(int64_t number) {
  // Dropping a graph does not end its capture.
  if (streams.capture && streams.capture->number == number) return;
  graphs.erase(number);
}

inline void begin_replay(int64_t number) {
  if (streams.is_capturing()) streams.refuse("replaying a graph");
  const Graph& graph = graphs.at(number);
  if (graph.draws_random_numbers) use_generator();
  for (int64_t segment : graph.segments) {
    if (caching_allocator.has_segment(segment)) continue;
    cuda_error(700, "an illegal memory access was encountered: the graph uses a tensor that was "
                    "freed, and its memory has gone back to the driver");
  }
}

// Runs the kernels from `first` on, and stops at one that Python runs. Returns its place, or -1.
inline int64_t replay_from(int64_t number, int64_t first) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const std::vector<Kernel>& kernels = graphs.at(number).kernels;
  const Clock known = streams.launch();
  for (size_t place = first; place < kernels.size(); ++place) {
    execute(kernels[place], known);
    if (!kernels[place].run) return place;
  }
  return -1;
}

}  // namespace simulated_gpu
