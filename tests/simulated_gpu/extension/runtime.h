// What the CUDA runtime keeps track of: pinned memory, copies and the last error.
#pragma once

#include <c10/util/Exception.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <utility>

#include "streams.h"

namespace simulated_gpu {

// Python reads and writes these in place: keep `Copies` in library.py in step.
struct Copies {
  int64_t blocking_to_device, blocking_to_host;
  int64_t bytes_to_device, bytes_to_host;
};
inline Copies copies{};

inline void count_copy_to_device(int64_t bytes, bool blocking) {
  if (blocking) streams.synchronize(current_stream, "a pageable or blocking copy to the device");
  copies.blocking_to_device += blocking;
  copies.bytes_to_device += bytes;
}

inline void count_copy_to_host(int64_t bytes, bool blocking) {
  if (blocking) streams.synchronize(current_stream, "a pageable or blocking copy to the host");
  copies.blocking_to_host += blocking;
  copies.bytes_to_host += bytes;
}

// For an operator whose result, or the result's size, the host must learn.
inline void count_read(const std::string& name) {
  if (streams.is_capturing()) streams.refuse(name + " makes the host read a value");
  count_copy_to_host(8, /*blocking=*/true);
}

class PinnedRanges {
 public:
  void add(const void* start, size_t size) {
    std::lock_guard lock(mutex_);
    sizes_[static_cast<const char*>(start)] = size;
  }

  bool remove(const void* start) {
    std::lock_guard lock(mutex_);
    auto range = sizes_.extract(static_cast<const char*>(start));
    // CUDA's host allocator reuses a block only once the copies that use it have ended.
    if (range) races.forget(start, range.mapped());
    return !range.empty();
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
    cuda_error(code, code == cudaErrorMemoryAllocation
                         ? "out of memory"
                         : "pointer does not correspond to a registered memory region");
  }
}

}  // namespace simulated_gpu
