// PyTorch's CUDA allocator over umpool. It holds no allocation policy.
//
// A block that `requests` does not know is the native allocator's, of a private pool. Every pointer carries our deleter
// all the same, because graph trees check for that.
#pragma once
#include <c10/util/env.h>

#include "device.h"
#include "receiver.h"

namespace umpool {
class Allocator final : public Receiver {
  static inline Allocator *only;
  const c10::DeleterFnPtr native_deleter = native.raw_deleter();
  const bool is_forced_uncached = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
  // Without caching, the native allocator passes each request to the driver.
  std::atomic<bool> is_caching{!is_forced_uncached && native.isEnabled()};
  std::vector<std::unique_ptr<Device>> devices;

  Device &device(DeviceIndex index) {
    TORCH_CHECK(size_t(index) < devices.size(), "Invalid device argument ", int(index), ": did you call init?");
    return *devices[index];
  }

  bool free_pooled(void *block) {
    auto request = requests.remove(block);
    if (request) devices[request->device]->free(block, *request);
    return bool(request);
  }

  C10_NOINLINE void free_natively(void *block) {
    call_native([&] { native_deleter(block); });
    // It frees shared tensors as it allocates. Taking other devices' locks then could deadlock.
    if (is_in_native) return;
    for (auto &device : devices) device->follow_native(block);
  }

  static void release(void *block) {
    if (block && !is_forked && !only->free_pooled(block)) only->free_natively(block);
  }

  static c10::DataPtr owning(void *block, DeviceIndex index) { return {block, block, release, {c10::DeviceType::CUDA, index}}; }

  void *take(size_t size, DeviceIndex index, cudaStream_t stream, const void *caller = nullptr) {
    TORCH_CHECK_WITH(OutOfMemoryError, size < size_t(1) << 60, "CUDA out of memory. Tried to allocate more than 1EB memory.");
    return size ? device(index).allocate(size, stream, caller) : nullptr;
  }

  void set_recording(const Recording &recording, bool clears) {
    for (auto &device : devices) device->get_books().with_history([&](History &history) { history.set(recording, clears); });
  }

  // With this setting, NCCL registers each segment of a snapshot for good, though the pool may map other pages there
  // later. PyTorch turns it off for its own expandable segments. Here, only a snapshot for Python has the pool's.
  static bool would_register(const void *caller) {
    auto is_set = [](const char *name) {
      std::string value = c10::utils::get_env(name).value_or("");
      return !value.empty() && std::strchr("1yYtT", value[0]);
    };
    return (is_set("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK") || is_set("NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK")) &&
           !is_in("libtorch_python", caller);
  }

  caching::SnapshotInfo complete(caching::SnapshotInfo snapshot, Id id, bool with_traces, const void *caller) {
    bool is_hidden = would_register(caller);
    if (is_hidden) {
      TORCH_WARN_ONCE("umpool: NCCL's tensor-registration hook covers only private pools, such as a MemPool's. "
                      "Other tensors lie on mapped pages, and work unregistered.");
    }
    for (size_t index = 0; index < devices.size(); index++) {
      if (id == Id(0, 0) && !is_hidden) devices[index]->describe(snapshot.segments);
      if (with_traces && index < snapshot.device_traces.size())
        devices[index]->get_books().with_history([&](History &history) { history.merge_into(snapshot.device_traces[index]); });
    }
    std::ranges::sort(snapshot.segments, {}, [](const auto &segment) { return std::pair(segment.device, segment.address); });
    return snapshot;
  }

 public:
  // It must never be destroyed: tensors are freed until the very end of the process.
  explicit Allocator(CUDAAllocator &native) : Receiver(native) { only = this; }

  // The parser of PyTorch's settings asserts that a `backend` key names the allocator in use.
  std::string name() override { return is_in("libc10_cuda", __builtin_return_address(0)) ? native.name() : "umpool"; }

  void init(int count) override {
    native.init(count);
    while (devices.size() < size_t(count)) devices.push_back(std::make_unique<Device>(native, devices.size()));
  }

  void enable(bool is_on) override {
    native.enable(is_on);
    is_caching = is_on && !is_forced_uncached;
  }

  c10::DataPtr allocate(size_t size) override {
    if (!is_caching.load(std::memory_order_relaxed)) return native.allocate(size);
    // Asking CUDA for the current device takes as long as all the rest.
    CUDAStream stream = c10::cuda::getCurrentCUDAStream(devices.size() == 1 ? 0 : -1);
    return owning(take(size, stream.device_index(), stream, __builtin_return_address(0)), stream.device_index());
  }
  c10::DeleterFnPtr raw_deleter() const override { return is_caching ? release : native.raw_deleter(); }

  void *raw_alloc(size_t size) override { return raw_alloc_with_stream(size, c10::cuda::getCurrentCUDAStream()); }
  void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    return is_caching ? take(size, c10::cuda::current_device(), stream) : native.raw_alloc_with_stream(size, stream);
  }
  void raw_delete(void *block) override {
    if (is_caching) release(block);
    else if (!free_pooled(block)) native.raw_delete(block);
  }

  void recordStream(const c10::DataPtr &data, CUDAStream stream) override {
    if (auto request = requests.find(data.get())) return device(request->device).record_stream(data.get(), *request, stream);
    // The native allocator silently ignores a pointer without its deleter. With no context, this one frees nothing.
    if (data.get_deleter() == release) native.recordStream({data.get(), nullptr, native_deleter, data.device()}, stream);
  }

  void *getBaseAllocation(void *block, size_t *size) override {
    auto request = requests.find(block);
    if (!request) return native.getBaseAllocation(block, size);
    if (size) *size = rounded(request->size);
    return block;
  }

  void enablePeerAccess(DeviceIndex index, DeviceIndex accessed) override {
    native.enablePeerAccess(index, accessed);
    check(umpool_allow_peer(device(accessed).pool(), index));
  }

  // Without peer access, a plain copy cannot reach mapped pages on another device.
  cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device, size_t size, cudaStream_t stream,
                          bool has_peer_access) override {
    if (has_peer_access || to_device == from_device) return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
  }

  caching::ShareableHandle shareIpcHandle(void *block) override {
    Device::has_shared_tensors = true;
    auto request = requests.find(block);
    if (!request) return native.shareIpcHandle(block);
    umpool_ipc_handle handle;
    check(umpool_ipc_export(device(request->device).pool(request->region), block, &handle));
    return {0, std::string(std::begin(handle.bytes), std::end(handle.bytes))};
  }

  double getMemoryFraction(DeviceIndex index) override { return device(index).get_fraction(); }
  void setMemoryFraction(double fraction, DeviceIndex index) override { device(index).set_fraction(fraction); }

  void emptyCache(Id id) override {
    Receiver::emptyCache(id);
    for (auto &device : devices) device->empty_cache(id);
  }

  // cuDNN's search asks how large a workspace it may try.
  void cacheInfo(DeviceIndex index, size_t *largest) override { *largest = device(index).room(); }

  DeviceStats getDeviceStats(DeviceIndex index) override { return device(index).stats(); }
  void resetAccumulatedStats(DeviceIndex index) override { device(index).reset_accumulated(); }
  void resetPeakStats(DeviceIndex index) override { device(index).reset_peaks(); }

  void beginAllocateToPool(DeviceIndex index, Id id, Filter filter) override { device(index).begin_route(id, std::move(filter)); }
  void endAllocateToPool(DeviceIndex index, Id id) override { device(index).end_route(id); }
  void releasePool(DeviceIndex index, Id id) override { device(index).release_pool(id); }

  caching::CheckpointDelta setCheckpointPoolState(DeviceIndex index, State state) override {
    auto delta = native.setCheckpointPoolState(index, std::move(state));
    for (c10::DataPtr &data : delta.dataptrs_allocd) data = owning(data.release_context(), index);
    device(index).follow_native();
    return delta;
  }

  void pushCompileContext(std::string &region) override {
    native.pushCompileContext(region);
    History::enter_region(region);
  }
  void popCompileContext() override {
    native.popCompileContext();
    History::leave_region();
  }

  // The native allocator gets neither observers nor its own failures to report, since those are retried.
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    for (auto &device : devices) device->add_observer(observer);
  }
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    native.attachAllocatorTraceTracker([tracker](const TraceEntry &entry) {
      if (entry.action_ != TraceEntry::OOM) tracker(entry);
    });
    for (auto &device : devices) device->get_books().with_history([&](History &history) { history.add_tracker(tracker); });
  }

#if PYTORCH < 211
  void setUseOnOOM(DeviceIndex index, Id id) override {
    native.setUseOnOOM(index, id);
    device(index).allow_borrowing();
  }
  caching::SnapshotInfo snapshot(Id id) override { return complete(native.snapshot(id), id, true, __builtin_return_address(0)); }
  void recordHistory(bool is_on, caching::CreateContextFn gather, size_t max_entries, RecordContext when, bool clears) override {
    native.recordHistory(is_on, gather, max_entries, when, clears);
    set_recording({is_on, gather, std::max<size_t>(max_entries, 1), when, {}}, clears);
  }
#else
  void setUseOnOOM(DeviceIndex index, Id id, bool is_on) override {
    native.setUseOnOOM(index, id, is_on);
    if (is_on) device(index).allow_borrowing();
  }
  caching::SnapshotInfo snapshot(Id id, bool with_traces) override {
    return complete(native.snapshot(id, with_traces), id, with_traces, __builtin_return_address(0));
  }
  void recordHistory(bool is_on, caching::CreateContextFn gather, size_t max_entries, RecordContext when, bool clears,
                     const std::vector<std::string> &skipped) override {
    native.recordHistory(is_on, gather, max_entries, when, clears, skipped);
    Recording recording{is_on, gather, std::max<size_t>(max_entries, 1), when, {}};
    for (const std::string &action : skipped)
      recording.skipped.push_back(c10::CachingDeviceAllocator::parseTraceEntryAction(action));
    set_recording(recording, clears);
  }
#endif
#if PYTORCH >= 210
  // The pool's segments serve every stream, and show as the default one's.
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex index) override {
    auto sizes = native.getExpandableSegmentSizes(index);
    std::vector<caching::SegmentInfo> segments;
    device(index).describe(segments);
    for (auto &segment : segments) sizes.emplace_back(nullptr, !segment.is_large, segment.total_size);
    return sizes;
  }
#endif
#if PYTORCH >= 212
  Context getContextForPointer(const void *address) override {
    umpool_pointer_properties found;
    auto request = umpool_lookup(nullptr, address, &found) == 0 ? requests.find(found.base) : std::nullopt;
    return request ? device(request->device).get_books().context_of(found.base) : native.getContextForPointer(address);
  }
#endif
#if PYTORCH >= 213
  // It rebuilds a private pool's blocks at their earlier addresses.
  c10::DataPtr allocateWithAddress(size_t size, void *address) override {
    CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    auto allocate = [&] { return native.allocateWithAddress(size, address).release_context(); };
    if (!size || !is_caching) return native.allocateWithAddress(size, address);
    return owning(device(stream.device_index()).allocate_privately(size, stream, allocate), stream.device_index());
  }
#endif
#if PYTORCH >= 214
  void annotateMemory(const void *block, const std::string &metadata) override {
    auto request = requests.find(block);
    if (!request) return native.annotateMemory(block, metadata);
    Books &books = device(request->device).get_books();
    Context context = books.gather(RecordContext::ALLOC);
    Span span{reinterpret_cast<uintptr_t>(block), request->size};
    books.with_history([&](History &history) { history.add(TraceEntry::ANNOTATE, span, request->stream, context, &metadata); });
  }
#endif
};
}  // namespace umpool
