// What torch requires of a PrivateUse1 backend: allocators, a device guard and hooks.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>

#include "caching_allocator.h"
#include "runtime.h"

namespace simulated_gpu {

constexpr auto kDeviceType = c10::DeviceType::PrivateUse1;
inline const c10::Device kDevice{kDeviceType, 0};

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, kDevice};
    void* data = caching_allocator.allocate(size);
    const Memory& memory = caching_allocator.memory;
    TORCH_CHECK_WITH(OutOfMemoryError, data, "CUDA out of memory. Tried to allocate ", size,
                     " bytes on a simulated GPU of ", memory.capacity / MiB, " MiB, with ",
                     memory.allocated / MiB, " MiB allocated and ", memory.reserved / MiB,
                     " MiB reserved.");
    return {data, data, [](void* data) { caching_allocator.free(data); }, kDevice};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
};
inline DeviceAllocator& device_allocator = *new DeviceAllocator;

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, c10::kCPU};
    void* data = c10::alloc_cpu(size);
    pinned.add(data, size);
    auto free = [](void* data) {
      pinned.remove(data);
      c10::free_cpu(data);
    };
    return {data, data, free, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
};

// Defined in tensors.h, since it launches a copy.
inline void resize_storage(const c10::Storage& storage, size_t size);

// Autograd uses these streams and events to run each backward operator on its forward's stream.
struct DeviceGuard : c10::impl::NoOpDeviceGuardImpl<kDeviceType> {
  static c10::Stream stream(int id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }
  static Event& event(void* pointer) { return *static_cast<Event*>(pointer); }

  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return stream(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(kDefaultStream); }
  c10::Stream getNewStream(c10::Device, int) const override { return stream(streams.create()); }

  c10::Stream exchangeStream(c10::Stream next) const noexcept override {
    return stream(std::exchange(current_stream, next.id()));
  }

  void record(void** pointer, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    if (!*pointer) *pointer = new Event;
    event(*pointer) = streams.record(stream.id());
  }

  void destroyEvent(void* pointer, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(pointer);
  }

  void block(void* pointer, const c10::Stream& stream) const override {
    if (pointer) streams.wait(stream.id(), event(pointer));
  }

  bool queryEvent(void* pointer) const override {
    return !pointer || streams.query(event(pointer));
  }

  bool queryStream(const c10::Stream& stream) const override {
    return streams.query(streams.record(stream.id()));
  }

  void synchronizeEvent(void* pointer) const override {
    if (pointer) streams.synchronize(event(pointer), "synchronizing an event");
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    streams.synchronize(stream.id(), "synchronizing a stream");
  }

  void synchronizeDevice(c10::DeviceIndex) const override { streams.synchronize_device(); }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return pinned.contains(data); }

  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }

  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

}  // namespace simulated_gpu
