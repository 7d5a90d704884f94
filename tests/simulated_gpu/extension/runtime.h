// What the CUDA runtime keeps track of: pinned memory, copies and the last error.
#pragma once

#include <c10/util/Exception.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <utility>

namespace simulated_gpu {

// Python reads and writes these in place: keep `Copies` in library.py in step.
struct Copies {
  int64_t blocking_to_device, blocking_to_host;
  int64_t bytes_to_device, bytes_to_host;
};
inline Copies copies{};

inline void count_copy_to_device(int64_t bytes, bool blocking) {
  copies.blocking_to_device += blocking;
  copies.bytes_to_device += bytes;
}

inline void count_copy_to_host(int64_t bytes, bool blocking) {
  copies.blocking_to_host += blocking;
  copies.bytes_to_host += bytes;
}

class PinnedRanges {
 public:
  void add(const void* start, size_t size) {
    std::lock_guard lock(mutex_);
    sizes_[static_cast<const char*>(start)] = size;
  }

  bool remove(const void* start) {
    std::lock_guard lock(mutex_);
    return sizes_.erase(static_cast<const char*>(start));
  }

  bool contains(const void* pointer) {
    std::lock_guard lock(mutex_);
    const auto* address = static_cast<const char*>(pointer);
    auto after = sizes_.upper_bound(address);
    if (after == sizes_.begin()) return false;
    const auto [start, size] = *std::prev(after);
    return address < start + size;
  }

 private:
  std::mutex mutex_;
  std::map<const char*, size_t> sizes_;
};
inline PinnedRanges& pinned = *new PinnedRanges;

// A failed call to the runtime leaves its code here until cudaGetLastError collects it. torch calls
// that after each kernel launch, so an innocent kernel reports the failure.
inline int last_error = 0;
constexpr int cudaErrorMemoryAllocation = 2;

inline void check_kernel_launch() {
  if (const int code = std::exchange(last_error, 0)) {
    const char* text = code == cudaErrorMemoryAllocation
                           ? "CUDA error: out of memory"
                           : "CUDA error: pointer does not correspond to a registered memory region";
    throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, code, text);
  }
}

}  // namespace simulated_gpu
