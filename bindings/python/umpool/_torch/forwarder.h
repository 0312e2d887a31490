// An allocator that passes every call to the native one. Only this file needs to know all of each version's functions.
#pragma once
#include "pytorch.h"

namespace umpool {
class Forwarder : public caching::CUDAAllocator {
 protected:
  using Id = MempoolId_t;
  using State = std::shared_ptr<caching::AllocatorState>;
  CUDAAllocator &native;

 public:
  explicit Forwarder(CUDAAllocator &native) : native(native) {}
  CUDAAllocator &get_native() { return native; }

  std::string name() override { return native.name(); }
  void init(int devices) override { native.init(devices); }
  bool initialized() override { return native.initialized(); }
  void enable(bool is_on) override { native.enable(is_on); }
  bool isEnabled() const override { return native.isEnabled(); }

  c10::DataPtr allocate(size_t size) override { return native.allocate(size); }
  c10::DeleterFnPtr raw_deleter() const override { return native.raw_deleter(); }
  void *raw_alloc(size_t size) override { return native.raw_alloc(size); }
  void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override { return native.raw_alloc_with_stream(size, stream); }
  void raw_delete(void *block) override { native.raw_delete(block); }
  void recordStream(const c10::DataPtr &data, CUDAStream stream) override { native.recordStream(data, stream); }
  void *getBaseAllocation(void *block, size_t *size) override { return native.getBaseAllocation(block, size); }
  void copy_data(void *to, const void *from, size_t size) const override { native.copy_data(to, from, size); }
  void enablePeerAccess(DeviceIndex device, DeviceIndex accessed) override { native.enablePeerAccess(device, accessed); }
  cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device, size_t size, cudaStream_t stream,
                          bool has_peer_access) override {
    return native.memcpyAsync(to, to_device, from, from_device, size, stream, has_peer_access);
  }
  caching::ShareableHandle shareIpcHandle(void *block) override { return native.shareIpcHandle(block); }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override { return native.getIpcDevPtr(std::move(handle)); }

  double getMemoryFraction(DeviceIndex device) override { return native.getMemoryFraction(device); }
  void setMemoryFraction(double fraction, DeviceIndex device) override { native.setMemoryFraction(fraction, device); }
  void emptyCache(Id id) override { native.emptyCache(id); }
  void cacheInfo(DeviceIndex device, size_t *largest) override { native.cacheInfo(device, largest); }
  DeviceStats getDeviceStats(DeviceIndex device) override { return native.getDeviceStats(device); }
  void resetAccumulatedStats(DeviceIndex device) override { native.resetAccumulatedStats(device); }
  void resetPeakStats(DeviceIndex device) override { native.resetPeakStats(device); }

  void beginAllocateToPool(DeviceIndex device, Id id, std::function<bool(cudaStream_t)> filter) override {
    native.beginAllocateToPool(device, id, std::move(filter));
  }
  void endAllocateToPool(DeviceIndex device, Id id) override { native.endAllocateToPool(device, id); }
  void releasePool(DeviceIndex device, Id id) override { native.releasePool(device, id); }
  int getPoolUseCount(DeviceIndex device, Id id) override { return native.getPoolUseCount(device, id); }
  bool checkPoolLiveAllocations(DeviceIndex device, Id id, const std::unordered_set<void *> &expected) override {
    return native.checkPoolLiveAllocations(device, id, expected);
  }
  State getCheckpointState(DeviceIndex device, Id id) override { return native.getCheckpointState(device, id); }
  caching::CheckpointDelta setCheckpointPoolState(DeviceIndex device, State state) override {
    return native.setCheckpointPoolState(device, std::move(state));
  }

  bool isHistoryEnabled() override { return native.isHistoryEnabled(); }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>> &labels) override {
    native.recordAnnotation(labels);
  }
  void pushCompileContext(std::string &region) override { native.pushCompileContext(region); }
  void popCompileContext() override { native.popCompileContext(); }
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override { native.attachOutOfMemoryObserver(observer); }
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    native.attachAllocatorTraceTracker(tracker);
  }

#if PYTORCH < 211
  void createOrIncrefPool(DeviceIndex device, Id id, CUDAAllocator *own) override { native.createOrIncrefPool(device, id, own); }
  void setUseOnOOM(DeviceIndex device, Id id) override { native.setUseOnOOM(device, id); }
  caching::SnapshotInfo snapshot(Id id) override { return native.snapshot(id); }
  void recordHistory(bool is_on, caching::CreateContextFn gather, size_t max_entries, RecordContext when, bool clears) override {
    native.recordHistory(is_on, gather, max_entries, when, clears);
  }
#else
  void createOrIncrefPool(DeviceIndex device, Id id, std::shared_ptr<CUDAAllocator> own) override {
    native.createOrIncrefPool(device, id, std::move(own));
  }
  void setUseOnOOM(DeviceIndex device, Id id, bool is_on) override { native.setUseOnOOM(device, id, is_on); }
  caching::SnapshotInfo snapshot(Id id, bool with_traces) override { return native.snapshot(id, with_traces); }
  void recordHistory(bool is_on, caching::CreateContextFn gather, size_t max_entries, RecordContext when, bool clears,
                     const std::vector<std::string> &skipped) override {
    native.recordHistory(is_on, gather, max_entries, when, clears, skipped);
  }
#endif
#if PYTORCH >= 210
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    return native.getExpandableSegmentSizes(device);
  }
  void setNoSplit(DeviceIndex device, Id id) override { native.setNoSplit(device, id); }
  void setUserMetadata(const std::string &metadata) override { native.setUserMetadata(metadata); }
  std::string getUserMetadata() override { return native.getUserMetadata(); }
#endif
#if PYTORCH >= 212
  Context getContextForPointer(const void *address) override { return native.getContextForPointer(address); }
  void attachOomRejectionObserver(caching::OomRejectionObserver observer) override {
    native.attachOomRejectionObserver(observer);
  }
#endif
#if PYTORCH >= 213
  void markCaptureBegin(DeviceIndex device) override { native.markCaptureBegin(device); }
  void markCaptureEnd(DeviceIndex device) override { native.markCaptureEnd(device); }
  c10::DataPtr allocateWithAddress(size_t size, void *address) override { return native.allocateWithAddress(size, address); }
#endif
#if PYTORCH >= 214
  bool supportsUserMetadata() override { return native.supportsUserMetadata(); }
  void annotateMemory(const void *block, const std::string &metadata) override { native.annotateMemory(block, metadata); }
#endif
#if PYTORCH >= 216
  bool isCaptureContext(DeviceIndex device) override { return native.isCaptureContext(device); }
  void restoreExpandableSegment(DeviceIndex device, cudaStream_t stream, Id id, bool is_small, size_t address, size_t reserved,
                                size_t page, caching::Expandable_Segments_Handle_Type handles,
                                const std::vector<std::pair<size_t, size_t>> &mapped) override {
    native.restoreExpandableSegment(device, stream, id, is_small, address, reserved, page, handles, mapped);
  }
#endif
};
}  // namespace umpool
