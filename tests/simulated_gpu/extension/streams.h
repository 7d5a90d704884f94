// Streams, the order that waits put between them, and what a stream may do while it is captured.
//
// Each kernel ends before its launch returns. The order is kept all the same, in vector clocks.
#pragma once

#include <c10/util/Exception.h>

#include <cstdint>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "races.h"

namespace simulated_gpu {

inline thread_local int current_stream = kDefaultStream;

struct Event {
  Clock clock{};
  int64_t capture = 0;  // The number of the capture that it was recorded in, if any.
};

enum class CaptureMode { kGlobal, kThreadLocal, kRelaxed };

struct Capture {
  int64_t number, pool;
  CaptureMode mode;
  int origin;
  std::set<int> streams;  // The origin, and each stream that has waited for one of these.
  std::thread::id thread = std::this_thread::get_id();
  bool invalidated = false;
};

template <typename... Parts>
[[noreturn]] void cuda_error(int code, const Parts&... parts) {
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, code,
                              c10::str("CUDA error: ", parts...));
}

class Streams {
 public:
  int64_t waits = 0;  // Python reads and writes this in place.
  std::optional<Capture> capture;

  int create() { return 1 + created_++ % (kStreams - 1); }

  bool is_capturing(int stream = current_stream) const {
    return capture && capture->streams.count(stream);
  }

  // Queues one launch. Returns what is sure to end before it, with the launch itself counted.
  Clock launch() {
    std::lock_guard lock(mutex_);
    if (is_capturing()) check_capture_is_valid();
    Clock& clock = clocks_[current_stream];
    merge(clock, host_);
    ++clock[current_stream];
    return clock;
  }

  Event record(int stream) {
    std::lock_guard lock(mutex_);
    return {clocks_[stream], is_capturing(stream) ? capture->number : 0};
  }

  void wait(int stream, const Event& event) {
    std::lock_guard lock(mutex_);
    if (capture && event.capture == capture->number) {
      if (stream == kDefaultStream) {
        invalidate(906, "operation would make the legacy stream depend on a capturing blocking "
                        "stream. Is an autograd graph from the default stream still alive?");
      }
      capture->streams.insert(stream);
    } else if (is_capturing(stream)) {
      invalidate(905, "dependency created on uncaptured work in another stream");
    }
    merge(clocks_[stream], event.clock);
  }

  void synchronize(const Event& event, const std::string& what) {
    std::lock_guard lock(mutex_);
    if (capture) {
      const bool same_thread = capture->thread == std::this_thread::get_id();
      const bool forbidden = capture->mode == CaptureMode::kGlobal ||
                             (capture->mode == CaptureMode::kThreadLocal && same_thread);
      if (forbidden || event.capture == capture->number) refuse(what);
    }
    ++waits;
    tell_host(event.clock);
  }

  void synchronize(int stream, const std::string& what) { synchronize(record(stream), what); }

  void synchronize_device() {
    std::lock_guard lock(mutex_);
    if (capture) refuse("synchronizing the device");
    ++waits;
    Clock all{};
    for (const Clock& clock : clocks_) merge(all, clock);
    tell_host(all);
  }

  // Work is always found to have ended, which tells the host as much as a wait would.
  bool query(const Event& event) {
    std::lock_guard lock(mutex_);
    if (capture && event.capture == capture->number) refuse("asking whether work has ended");
    tell_host(event.clock);
    return true;
  }

  // For a launch that blocks the host. Its wait was counted before it.
  void finish_launch() { query(record(current_stream)); }

  [[noreturn]] void refuse(const std::string& what) {
    invalidate(900, "operation not permitted when stream is capturing: " + what);
  }

  void begin_capture(int64_t number, int64_t pool, CaptureMode mode) {
    capture = Capture{number, pool, mode, current_stream, {current_stream}};
  }

  // The capture is over, whether or not this throws.
  void end_capture() {
    const Capture ended = *std::exchange(capture, std::nullopt);
    if (ended.invalidated) fail_as_invalidated();
    for (int stream : ended.streams) {
      if (clocks_[ended.origin][stream] < clocks_[stream][stream]) {
        cuda_error(904, "capturing stream has unjoined work");
      }
    }
  }

  void reset() {
    capture.reset();
    races.reset();
    synchronize_device();
    current_stream = kDefaultStream;
    waits = created_ = 0;
  }

 private:
  void tell_host(const Clock& ended) {
    merge(host_, ended);
    races.host_has_waited(host_);
  }

  [[noreturn]] void invalidate(int code, const std::string& text) {
    capture->invalidated = true;
    cuda_error(code, text);
  }

  [[noreturn]] static void fail_as_invalidated() {
    cuda_error(901, "operation failed due to a previous error during capture");
  }

  void check_capture_is_valid() const {
    if (capture->invalidated) fail_as_invalidated();
  }

  std::mutex mutex_;
  std::array<Clock, kStreams> clocks_{};
  Clock host_{};
  int64_t created_ = 0;
};
inline Streams& streams = *new Streams;

}  // namespace simulated_gpu
