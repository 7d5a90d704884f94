// Which launch last wrote each byte and which have read it since, to find a use that lacks a wait.
#pragma once

#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace simulated_gpu {

// The default stream, and the pool of 32 that `torch.cuda.Stream()` hands out in turn.
constexpr int kDefaultStream = 0, kStreams = 33;

// For each stream, how many of its launches are known to have ended.
using Clock = std::array<int64_t, kStreams>;

inline void merge(Clock& clock, const Clock& other) {
  int64_t* times = clock.data();
  const int64_t* others = other.data();
  for (int i = 0; i < kStreams; ++i) {
    if (others[i] > times[i]) times[i] = others[i];
  }
}

inline std::string stream_name(int stream) {
  return stream == kDefaultStream ? "the default stream" : "stream " + std::to_string(stream);
}

// Bytes that a kernel uses: on the device, or in pinned memory.
struct Span {
  const char *start, *end;
  bool written, pinned;
};

class Races {
 public:
  // `known` is what has surely ended before this launch.
  void launch(const std::string& name, const std::vector<Span>& spans, int stream,
              const Clock& known) {
    std::lock_guard lock(mutex_);
    const Use use{stream, known[stream], &*names_.insert(name).first};
    for (const Span& span : spans) {
      if (const Conflict conflict = find_conflict(span, known); conflict.use) {
        report(name + " on " + stream_name(stream), span, conflict,
               "Add `wait_stream` or an event. If the tensor was freed in between, it needed "
               "`record_stream`.");
      }
    }
    for (const Span& span : spans) {
      span.written ? note_write(span, use) : note_read(span, use);
      if (span.pinned) note_pinned(span, use);
    }
  }

  void use_on_host(const std::string& name, const Span& span) {
    std::lock_guard lock(mutex_);
    if (const Conflict conflict = find_conflict(span, host_); conflict.use) {
      report(name + " on the host", span, conflict, "Synchronize that stream or an event first.");
    }
  }

  bool pinned_memory_is_in_use() const { return pinned_in_use_; }

  void host_has_waited(const Clock& host) {
    std::lock_guard lock(mutex_);
    host_ = host;
    pinned_in_use_ = !std::ranges::equal(last_pinned_use_, host, std::less_equal());
    for (auto next = uploads_.begin(); next != uploads_.end();) {
      const auto upload = next++;
      if (upload->second.use.ended_by(host)) finish(upload);
    }
  }

  // For memory that goes back to the system.
  void forget(const void* pointer, size_t size) {
    std::lock_guard lock(mutex_);
    const auto* start = static_cast<const char*>(pointer);
    const auto first = split(start);
    ranges_.erase(first, split(start + size));
    uploads_.erase(uploads_.lower_bound(start), uploads_.lower_bound(start + size));
  }

  // For a block that the allocator hands out again only once this stream is done with it.
  void forget_stream(const char* start, size_t size, int stream) {
    std::lock_guard lock(mutex_);
    for (auto range = split(start), last = split(start + size); range != last; ++range) {
      if (range->second.write.stream == stream) range->second.write = {};
      std::erase_if(range->second.reads, [&](const Use& use) { return use.stream == stream; });
    }
  }

  void reset() {
    std::lock_guard lock(mutex_);
    ranges_.clear();
    uploads_.clear();
  }

 private:
  struct Use {
    int stream = kDefaultStream;
    int64_t time = 0;
    const std::string* name = nullptr;

    bool ended_by(const Clock& clock) const { return time <= clock[stream]; }
  };
  struct Range {
    const char* end;
    Use write;
    std::vector<Use> reads;  // The last of each stream.
  };
  struct Conflict {
    const Use* use = nullptr;
    bool wrote = false;
  };
  // numpy and file reads write without torch's knowledge, so a checksum has to find them.
  struct Upload {
    std::string_view bytes;
    size_t checksum;
    Use use;
  };
  using Ranges = std::map<const char*, Range>;
  using Uploads = std::map<const char*, Upload>;

  [[noreturn]] static void report(const std::string& user, const Span& span,
                                  const Conflict& conflict, const char* advice) {
    TORCH_CHECK(false, "Race between streams: ", user, span.written ? " writes " : " reads ",
                span.pinned ? "pinned memory" : "memory", " that ", *conflict.use->name, " on ",
                stream_name(conflict.use->stream), " may still be ",
                conflict.wrote ? "writing. " : "reading. ", advice);
  }

  // The first range that ends after this address.
  Ranges::iterator first_after(const char* address) {
    auto range = ranges_.upper_bound(address);
    if (range == ranges_.begin()) return range;
    auto before = range;
    return (--before)->second.end > address ? before : range;
  }

  // Makes this address a boundary, and returns the first range from there on.
  Ranges::iterator split(const char* address) {
    auto range = first_after(address);
    if (range == ranges_.end() || range->first >= address) return range;
    auto second_half = ranges_.emplace(address, range->second).first;
    range->second.end = address;
    return second_half;
  }

  Conflict find_conflict(const Span& span, const Clock& known) {
    auto range = first_after(span.start);
    for (; range != ranges_.end() && range->first < span.end; ++range) {
      if (!range->second.write.ended_by(known)) return {&range->second.write, true};
      if (!span.written) continue;
      for (const Use& read : range->second.reads) {
        if (!read.ended_by(known)) return {&read, false};
      }
    }
    return {};
  }

  void note_write(const Span& span, const Use& use) {
    const auto first = split(span.start);
    const auto after = ranges_.erase(first, split(span.end));
    ranges_.emplace_hint(after, span.start, Range{span.end, use});
  }

  void note_read(const Span& span, const Use& use) {
    split(span.end);
    auto range = split(span.start);
    for (const char* address = span.start; address < span.end; address = range++->second.end) {
      if (range == ranges_.end() || range->first > address) {
        const char* end = range == ranges_.end() ? span.end : std::min(span.end, range->first);
        range = ranges_.emplace_hint(range, address, Range{end});
      }
      std::vector<Use>& reads = range->second.reads;
      size_t place = 0;
      while (place < reads.size() && reads[place].stream != use.stream) ++place;
      (place < reads.size() ? reads[place] : reads.emplace_back()) = use;
    }
  }

  void note_pinned(const Span& span, const Use& use) {
    last_pinned_use_[use.stream] = use.time;
    pinned_in_use_ = true;
    for (auto next = uploads_.begin(); next != uploads_.end();) {
      const auto upload = next++;
      const std::string_view bytes = upload->second.bytes;
      const bool overlaps = bytes.data() < span.end && span.start < bytes.data() + bytes.size();
      if (span.written ? overlaps : bytes.data() == span.start) finish(upload);
    }
    if (span.written) return;
    const std::string_view bytes(span.start, span.end - span.start);
    uploads_[span.start] = {bytes, std::hash<std::string_view>()(bytes), use};
  }

  void finish(Uploads::iterator found) {
    const Upload upload = found->second;
    uploads_.erase(found);
    TORCH_CHECK(std::hash<std::string_view>()(upload.bytes) == upload.checksum,
                "Race between streams: the host changed ", upload.bytes.size(),
                " bytes of pinned memory that a copy on ", stream_name(upload.use.stream),
                " may still have been reading. Synchronize that stream or an event first.");
  }

  std::mutex mutex_;
  Ranges ranges_;
  Uploads uploads_;
  std::set<std::string> names_;
  Clock host_{}, last_pinned_use_{};
  bool pinned_in_use_ = false;
};
inline Races& races = *new Races;

}  // namespace simulated_gpu
