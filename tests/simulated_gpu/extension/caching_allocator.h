// CUDA's caching allocator at its default settings, over the host's memory.
//
// It takes segments from the driver and cuts blocks out of them. A freed block stays reserved, and
// a segment can go back only when all of it is free. The rules are those of torch's
// CUDACachingAllocator.cpp, and the sizes those of c10/core/AllocatorConfig.h.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <tuple>

namespace simulated_gpu {

constexpr int64_t MiB = 1 << 20;

// Python reads and writes these in place: keep `Memory` in library.py in step.
struct Memory {
  int64_t capacity;
  int64_t context;  // What the driver holds outside the allocator.
  double fraction;  // The share of `capacity` that the allocator may reserve.
  int64_t allocated, reserved, max_allocated, max_reserved;
};

class CachingAllocator {
 public:
  Memory memory{};

  // Returns null when out of memory.
  void* allocate(int64_t requested) {
    std::lock_guard lock(mutex_);
    const int64_t size = round_up(requested, kMinBlockSize);
    const bool small = size <= kSmallSize;
    Pool& pool = pool_of(small);
    auto best_fit = [&] { return pool.lower_bound({size, 0, nullptr}); };
    if (best_fit() == pool.end() && !reserve_segment(size, small)) {
      release_free_segments();
      if (!reserve_segment(size, small)) return nullptr;
    }
    char* address = std::get<char*>(*best_fit());
    Block& block = take(address);

    // A large block keeps a remainder that only the small pool could use.
    const int64_t remainder = block.size - size;
    if (small ? remainder >= kMinBlockSize : remainder > kSmallSize) {
      block.size = size;
      put(address + size, {remainder, block.segment});
    }
    memory.allocated += block.size;
    memory.max_allocated = std::max(memory.max_allocated, memory.allocated);
    return address;
  }

  void free(void* pointer) {
    std::lock_guard lock(mutex_);
    auto found = blocks_.find(static_cast<char*>(pointer));
    if (found == blocks_.end()) return;  // From before the last `reset`.
    memory.allocated -= found->second.size;
    const int64_t segment = found->second.segment.number;
    auto merges = [&](auto other) {
      return other->second.free && other->second.segment.number == segment;
    };
    if (auto next = std::next(found); next != blocks_.end() && merges(next)) {
      found->second.size += take(next->first).size;
      blocks_.erase(next);
    }
    if (found != blocks_.begin() && merges(std::prev(found))) {
      take(std::prev(found)->first).size += found->second.size;
      found = std::prev(blocks_.erase(found));
    }
    put(found->first, found->second);
  }

  void empty_cache() {
    std::lock_guard lock(mutex_);
    release_free_segments();
  }

  // Empties the GPU. Segments still in use stay mapped for their tensors, but count no longer.
  void reset() {
    std::lock_guard lock(mutex_);
    release_free_segments();
    blocks_.clear();
    small_pool_.clear();
    large_pool_.clear();
    memory.allocated = memory.reserved = memory.max_allocated = memory.max_reserved = 0;
  }

 private:
  static constexpr int64_t kMinBlockSize = 512;
  static constexpr int64_t kSmallSize = 1 * MiB;
  static constexpr int64_t kSmallBuffer = 2 * MiB;
  static constexpr int64_t kMinLargeAlloc = 10 * MiB;
  static constexpr int64_t kLargeBuffer = 20 * MiB;
  static constexpr int64_t kRoundLarge = 2 * MiB;

  struct Segment {
    int64_t number, size;
    bool small;
  };
  struct Block {
    int64_t size;
    Segment segment;
    bool free = true;
  };
  // Free blocks by size, segment number and address. CUDA breaks ties by address alone, but the
  // addresses that mmap gives would make one run differ from the next.
  using Pool = std::set<std::tuple<int64_t, int64_t, char*>>;

  static int64_t round_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

  Pool& pool_of(bool small) { return small ? small_pool_ : large_pool_; }

  void put(char* address, Block block) {
    block.free = true;
    blocks_[address] = block;
    pool_of(block.segment.small).insert({block.size, block.segment.number, address});
  }

  Block& take(char* address) {
    Block& block = blocks_.at(address);
    block.free = false;
    pool_of(block.segment.small).erase({block.size, block.segment.number, address});
    return block;
  }

  bool reserve_segment(int64_t block_size, bool small) {
    const int64_t size = small                         ? kSmallBuffer
                         : block_size < kMinLargeAlloc ? kLargeBuffer
                                                       : round_up(block_size, kRoundLarge);
    const auto allowed = static_cast<int64_t>(memory.fraction * memory.capacity);
    if (memory.reserved + size > std::min(allowed, memory.capacity - memory.context)) return false;
    // Pages that are never written take no RAM, so a test can fill a GPU larger than the host.
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (address == MAP_FAILED) return false;
    put(static_cast<char*>(address), {size, {++segments_, size, small}});
    memory.reserved += size;
    memory.max_reserved = std::max(memory.max_reserved, memory.reserved);
    return true;
  }

  void release_free_segments() {
    for (auto next = blocks_.begin(); next != blocks_.end();) {
      const auto [address, block] = *next++;
      if (!block.free || block.size < block.segment.size) continue;
      take(address);
      blocks_.erase(address);
      munmap(address, block.size);
      memory.reserved -= block.size;
    }
  }

  std::mutex mutex_;  // Backward runs in a thread of its own.
  std::map<char*, Block> blocks_;
  Pool small_pool_, large_pool_;
  int64_t segments_ = 0;
};

// Never destroyed, since tensors can outlive the library's static objects at exit.
inline CachingAllocator& caching_allocator = *new CachingAllocator;

}  // namespace simulated_gpu
