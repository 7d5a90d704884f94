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

struct Kernel {
  std::string name;
  Tensors reads, writes;      // CPU tensors over the device's memory, or over pinned memory.
  std::function<void()> run;  // Empty for a kernel that Python runs.
};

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
  streams.launch();
  if (!streams.is_capturing()) {
    if (kernel.run) kernel.run();
    return -1;
  }
  Graph& graph = graphs.at(streams.capture->number);
  for (const Tensors* tensors : {&kernel.reads, &kernel.writes}) {
    for (const Tensor& tensor : *tensors) {
      if (auto segment = caching_allocator.segment_of(tensor.data_ptr())) {
        graph.segments.insert(segment);
      }
    }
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
  streams.launch();
}

// Runs the kernels from `first` on, and stops at one that Python runs. Returns its place, or -1.
inline int64_t replay_from(int64_t number, int64_t first) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const std::vector<Kernel>& kernels = graphs.at(number).kernels;
  for (size_t place = first; place < kernels.size(); ++place) {
    if (!kernels[place].run) return place;
    kernels[place].run();
  }
  return -1;
}

}  // namespace simulated_gpu
