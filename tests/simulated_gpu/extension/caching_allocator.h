// CUDA's caching allocator at its default settings, over the host's memory.
//
// It takes segments from the driver and cuts blocks out of them. A freed block stays reserved, and
// a segment can go back only when all of it is free. A segment serves only the stream that first
// asked for it, and under capture only the graph's private pool. The rules are those of torch's
// CUDACachingAllocator.cpp, and the sizes those of c10/core/AllocatorConfig.h.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <tuple>

#include "streams.h"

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
    const Owner owner{streams.is_capturing() ? streams.capture->pool : 0, current_stream, small};
    FreeBlocks& candidates = free_blocks_[owner];
    auto best_fit = [&] { return candidates.lower_bound({size, 0, nullptr}); };
    if (best_fit() == candidates.end() && !reserve_segment(size, owner)) {
      release_free_segments();
      if (!reserve_segment(size, owner)) return nullptr;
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
    for (int stream : std::exchange(found->second.recorded_streams, {})) {
      races.forget_stream(found->first, found->second.size, stream);
    }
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

  // CUDA would hold the freed block back until this stream is done. Here it is done at once.
  void record_stream(void* pointer, int stream) {
    std::lock_guard lock(mutex_);
    auto found = blocks_.find(static_cast<char*>(pointer));
    if (found == blocks_.end() || found->second.segment.owner.stream == stream) return;
    found->second.recorded_streams.push_back(stream);
  }

  void empty_cache() {
    std::lock_guard lock(mutex_);
    release_free_segments();
  }

  void retain_pool(int64_t pool) {
    std::lock_guard lock(mutex_);
    auto [found, is_new] = graphs_in_pool_.try_emplace(pool, 0);
    TORCH_CHECK(is_new || found->second > 0,
                "it->second->use_count > 0 INTERNAL ASSERT FAILED: every graph of this memory pool "
                "is gone, so its handle cannot be used again.");
    ++found->second;
  }

  void release_pool(int64_t pool) {
    std::lock_guard lock(mutex_);
    --graphs_in_pool_[pool];
  }

  // The number of the segment that holds this address, or 0.
  int64_t segment_of(const char* pointer) {
    std::lock_guard lock(mutex_);
    auto after = blocks_.upper_bound(const_cast<char*>(pointer));
    if (after == blocks_.begin()) return 0;
    const auto& [address, block] = *std::prev(after);
    return pointer < address + block.size ? block.segment.number : 0;
  }

  bool has_segment(int64_t number) {
    std::lock_guard lock(mutex_);
    return !released_segments_.count(number);
  }

  // Empties the GPU. Segments still in use stay mapped for their tensors, but count no longer.
  void reset() {
    std::lock_guard lock(mutex_);
    release_free_segments();
    blocks_.clear();
    free_blocks_.clear();
    memory.allocated = memory.reserved = memory.max_allocated = memory.max_reserved = 0;
  }

 private:
  static constexpr int64_t kMinBlockSize = 512;
  static constexpr int64_t kSmallSize = 1 * MiB;
  static constexpr int64_t kSmallBuffer = 2 * MiB;
  static constexpr int64_t kMinLargeAlloc = 10 * MiB;
  static constexpr int64_t kLargeBuffer = 20 * MiB;
  static constexpr int64_t kRoundLarge = 2 * MiB;

  struct Owner {
    int64_t pool;  // 0, or a private pool of graphs.
    int stream;
    bool small;
    auto operator<=>(const Owner&) const = default;
  };
  struct Segment {
    int64_t number, size;
    Owner owner;
  };
  struct Block {
    int64_t size;
    Segment segment;
    bool free = true;
    std::vector<int> recorded_streams;
  };
  // Free blocks by size, segment number and address. CUDA breaks ties by address alone, but the
  // addresses that mmap gives would make one run differ from the next.
  using FreeBlocks = std::set<std::tuple<int64_t, int64_t, char*>>;

  static int64_t round_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

  void put(char* address, Block block) {
    block.free = true;
    blocks_[address] = block;
    free_blocks_[block.segment.owner].insert({block.size, block.segment.number, address});
  }

  Block& take(char* address) {
    Block& block = blocks_.at(address);
    block.free = false;
    free_blocks_[block.segment.owner].erase({block.size, block.segment.number, address});
    return block;
  }

  bool reserve_segment(int64_t block_size, Owner owner) {
    const int64_t size = owner.small                   ? kSmallBuffer
                         : block_size < kMinLargeAlloc ? kLargeBuffer
                                                       : round_up(block_size, kRoundLarge);
    const auto allowed = static_cast<int64_t>(memory.fraction * memory.capacity);
    if (memory.reserved + size > std::min(allowed, memory.capacity - memory.context)) return false;
    // Pages that are never written take no RAM, so a test can fill a GPU larger than the host.
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (address == MAP_FAILED) return false;
    // Capture computes nothing, so its outputs must not pass for zeros. These bytes read as NaN.
    if (owner.pool) std::memset(address, 0xff, size);
    put(static_cast<char*>(address), {size, {++segments_, size, owner}});
    memory.reserved += size;
    memory.max_reserved = std::max(memory.max_reserved, memory.reserved);
    return true;
  }

  void release_free_segments() {
    if (streams.capture) return;  // `cudaFree` would synchronize.
    for (auto next = blocks_.begin(); next != blocks_.end();) {
      const auto [address, block] = *next++;
      if (!block.free || block.size < block.segment.size) continue;
      if (block.segment.owner.pool && graphs_in_pool_.at(block.segment.owner.pool)) continue;
      take(address);
      blocks_.erase(address);
      released_segments_.insert(block.segment.number);
      races.forget(address, block.size);
      munmap(address, block.size);
      memory.reserved -= block.size;
    }
  }

  std::mutex mutex_;  // Backward runs in a thread of its own.
  std::map<char*, Block> blocks_;
  std::map<Owner, FreeBlocks> free_blocks_;
  std::map<int64_t, int> graphs_in_pool_;
  std::set<int64_t> released_segments_;
  int64_t segments_ = 0;
};

// Never destroyed, since tensors can outlive the library's static objects at exit.
inline CachingAllocator& caching_allocator = *new CachingAllocator;

}  // namespace simulated_gpu
