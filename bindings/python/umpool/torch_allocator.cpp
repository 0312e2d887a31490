// PyTorch's CUDA allocator interface over umpool's C library. It holds no allocation policy.
// The pool is never called under `mutex`, because its out-of-memory handlers may free tensors.
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>
#include <umpool.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <thread>
#include <unordered_map>

namespace {
namespace plug = torch::cuda::CUDAPluggableAllocator;
namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::cuda::MempoolId_t;
using Lock = std::lock_guard<std::mutex>;

void check(int status) { TORCH_CHECK(status == 0, "umpool: ", umpool_last_error()); }

uint64_t figure(umpool_pool *pool, const char *name) {
  uint64_t value;
  check(umpool_stat(pool, name, &value));
  return value;
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  if (cudaStreamIsCapturing(stream, &status) == cudaSuccess) return status != cudaStreamCaptureStatusNone;
  (void)cudaGetLastError();
  return true;
}

// PyTorch never destroys its own streams. An external stream's id is its handle.
bool lives_forever(c10::cuda::CUDAStream stream) {
  return stream.id() == 0 || stream.id() != reinterpret_cast<intptr_t>(stream.stream());
}

// To the pool, the NULL stream is that of the current context, which need not be of the stream's device.
bool record_use(umpool_pool *pool, void *block, c10::cuda::CUDAStream stream) try {
  if (stream.stream()) return umpool_record_use(pool, block, stream) == 0;
  c10::cuda::CUDAGuard on_its_device(stream.device_index());
  (void)is_capturing(nullptr);  // a thread's first call gives it a context
  return umpool_record_use(pool, block, nullptr) == 0;
} catch (const c10::Error &) {
  return false;
}

[[noreturn]] void unsupported(const char *what) { TORCH_CHECK(false, "umpool does not support ", what); }
constexpr char TREES[] = "torch.compile's CUDA graph trees (mode=\"reduce-overhead\" or \"max-autotune\"); "
                         "use the default mode, \"max-autotune-no-cudagraphs\" or torch.cuda.graph";
constexpr char HISTORY[] = "PyTorch's memory snapshots; set `trace` in umpool's config, and run `umpool report`";
constexpr char SHARING[] = "sending CUDA tensors to other processes";

struct Block {
  size_t size;
  DeviceIndex device;
  cudaStream_t stream;
  // Those that the pool can be told of only at the free, as they are not attached.
  std::vector<c10::cuda::CUDAStream> other_streams;
};

// What PyTorch calls a private pool, with the graphs that use it and the stream that is capturing into it.
struct GraphPool {
  std::shared_ptr<umpool_scope> scope{umpool_scope_create(), umpool_scope_destroy};
  int graphs = 0;
  std::optional<cudaStream_t> capturing;
  // The thread that is about to start the capture. Until another has seen it under way, only this one can tell a
  // capture that has failed from one that is yet to start.
  std::optional<std::thread::id> starter;
};

struct Device {
  std::atomic<umpool_pool *> pool{nullptr};
  std::once_flag opening;
  size_t configured_limit;
  // The rest is guarded by `mutex`.
  double fraction = 1;
  c10::CachingAllocator::Stat count, allocated, requested;
  int64_t out_of_memory_errors = 0;
  std::vector<cudaStream_t> attached;
  std::map<MempoolId_t, GraphPool> graph_pools;
  int captures = 0;
};

class Allocator : public plug::CUDAPluggableAllocator {
  std::mutex mutex;
  const umpool_client client = umpool_client_create();
  std::unordered_map<void *, Block> blocks;
  std::array<Device, C10_COMPILE_TIME_MAX_GPUS> devices;

  // PyTorch's own allocator counts in these units too.
  static size_t rounded(size_t size) { return (size + 511) / 512 * 512; }
  static void release(void *block) { instance().raw_delete(block); }

  umpool_pool *pool_of(DeviceIndex index) {
    Device &device = devices.at(index);
    if (umpool_pool *pool = device.pool.load(std::memory_order_acquire)) return pool;
    umpool_pool *pool;
    check(umpool_device_pool(index, &pool));
    TORCH_CHECK(std::strncmp(umpool_memory(pool), "cuda ", 5) == 0, "umpool: the config gives the devices ",
                umpool_memory(pool), " memory; their provider needs kind = 'cuda'");
    size_t limit = figure(pool, "limit_bytes");
    std::call_once(device.opening, [&] {
      // On a new thread, NULL is the pool's own default stream, and not that of a green context that will be destroyed.
      std::thread([&] { (void)umpool_stream_attach(pool, nullptr); }).join();
      device.configured_limit = limit, device.pool = pool;
    });
    return pool;
  }

  // For a stream of the pool's own device that lives forever, other than NULL. Says whether it is attached.
  bool attach(umpool_pool *pool, DeviceIndex index, cudaStream_t stream, std::unique_lock<std::mutex> &lock) {
    auto &attached = devices[index].attached;
    if (std::ranges::count(attached, stream)) return true;
    if (is_capturing(stream)) return false;
    lock.unlock();
    bool is_attached = umpool_stream_attach(pool, stream) == 0;  // a bare stream works too
    lock.lock();
    if (is_attached) attached.push_back(stream);
    return is_attached;
  }

  void *take(size_t size, DeviceIndex index, cudaStream_t stream, bool may_attach) {
    if (size == 0) return nullptr;
    umpool_pool *pool = pool_of(index);
    void *block = umpool_alloc_owned(pool, size, 0, stream, client);
    if (!block && end_failed_captures(index)) block = umpool_alloc_owned(pool, size, 0, stream, client);
    Device &device = devices[index];
    std::unique_lock lock(mutex);
    if (!block) {
      check(umpool_last_error_kind() != UMPOOL_OUT_OF_MEMORY);
      device.out_of_memory_errors++;
      TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. umpool on GPU ", int(index), ": ", umpool_last_error());
    }
    blocks.emplace(block, Block{size, index, stream, {}});
    device.count.increase(1), device.allocated.increase(rounded(size)), device.requested.increase(size);
    if (device.captures)
      for (auto &[id, graph_pool] : device.graph_pools)
        if (graph_pool.starter && graph_pool.capturing == stream && is_capturing(stream)) graph_pool.starter.reset();
    if (may_attach && stream) attach(pool, index, stream, lock);
    return block;
  }

  // A capture that fails is never reported as ended, and would keep the pool from waiting for the device for ever.
  bool end_failed_captures(DeviceIndex index) {
    std::vector<MempoolId_t> failed;
    {
      Lock lock(mutex);
      auto me = std::this_thread::get_id();
      for (auto &[id, graph_pool] : devices[index].graph_pools)
        if (graph_pool.capturing && graph_pool.starter.value_or(me) == me && !is_capturing(*graph_pool.capturing))
          failed.push_back(id);
    }
    for (auto id : failed) endAllocateToPool(index, id);
    return !failed.empty();
  }

 public:
  Allocator() : CUDAPluggableAllocator(nullptr, nullptr) {}

  // Never destroyed: tensors are freed until the very end of the process.
  static Allocator &instance() {
    static Allocator *only = new Allocator;
    return *only;
  }

  c10::DataPtr allocate(size_t size) override {
    void *block = raw_alloc(size);
    return {block, block, release, c10::Device(c10::DeviceType::CUDA, c10::cuda::current_device())};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void *raw_alloc(size_t size) override {
    auto stream = c10::cuda::getCurrentCUDAStream();
    return take(size, stream.device_index(), stream, lives_forever(stream));
  }
  void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    return take(size, c10::cuda::current_device(), stream, false);
  }

  void raw_delete(void *address) override {
    std::unique_lock lock(mutex);
    auto entry = blocks.extract(address);
    if (!entry) return;
    const Block &block = entry.mapped();
    Device &device = devices[block.device];
    device.count.decrease(1), device.allocated.decrease(rounded(block.size)), device.requested.decrease(block.size);
    lock.unlock();
    // This runs in destructors. A failure means a broken context or a forked child, and the block then stays live.
    for (auto stream : block.other_streams)
      if (!record_use(device.pool, address, stream)) return;
    (void)umpool_free_owned(device.pool, address);
  }

  void recordStream(const c10::DataPtr &data, c10::cuda::CUDAStream stream) override {
    std::unique_lock lock(mutex);
    auto found = blocks.find(data.get());
    if (found == blocks.end()) return;
    Block &block = found->second;  // the caller keeps it live
    bool is_near = stream.device_index() == block.device;
    if (is_near && block.stream == stream.stream()) return;
    umpool_pool *pool = devices[block.device].pool;
    // The NULL stream may be a green context's, which is not attached.
    if (is_near && stream.stream() && lives_forever(stream) && attach(pool, block.device, stream, lock)) {
      lock.unlock();
      check(umpool_record_use(pool, data.get(), stream));
    } else if (!std::ranges::count(block.other_streams, stream)) {
      block.other_streams.push_back(stream);
    }
  }

  void enablePeerAccess(DeviceIndex index, DeviceIndex accessed) override {
    CUDAPluggableAllocator::enablePeerAccess(index, accessed);
    check(umpool_allow_peer(pool_of(accessed), index));
  }

  // Without peer access, a plain copy cannot reach mapped pages on another device.
  cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device, size_t size, cudaStream_t stream,
                          bool has_peer_access) override {
    if (has_peer_access || to_device == from_device) return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
  }

  void *getBaseAllocation(void *address, size_t *size) override {
    Lock lock(mutex);
    auto found = blocks.find(address);
    TORCH_CHECK(found != blocks.end(), "umpool: ", address, " is not the start of a live block");
    if (size) *size = found->second.size;
    return address;
  }

  double getMemoryFraction(DeviceIndex index) override {
    Lock lock(mutex);
    return devices.at(index).fraction;
  }
  void setMemoryFraction(double fraction, DeviceIndex index) override {
    TORCH_CHECK(0 <= fraction && fraction <= 1, "invalid fraction: ", fraction, ". Please set within [0, 1].");
    umpool_pool *pool = pool_of(index);
    size_t limit = fraction < 1 ? size_t(fraction * getMemoryInfo(index).second) : SIZE_MAX;
    check(umpool_set_limit(pool, std::min(limit, devices[index].configured_limit)));
    Lock lock(mutex);
    devices[index].fraction = fraction;
  }

  void emptyCache(MempoolId_t) override {
    for (size_t index = 0; index < devices.size(); index++)
      if (umpool_pool *pool = devices[index].pool) {
        end_failed_captures(index);
        check(umpool_trim(pool, 0));
      }
  }

  // cuDNN's search asks how large a workspace it may try.
  void cacheInfo(DeviceIndex index, size_t *largest) override {
    umpool_pool *pool = pool_of(index);
    size_t reachable = std::min<size_t>(figure(pool, "held_bytes") + getMemoryInfo(index).first, figure(pool, "limit_bytes"));
    *largest = reachable - std::min<size_t>(reachable, figure(pool, "live_bytes"));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex index) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    Device &device = devices.at(index);
    if (umpool_pool *pool = device.pool) {
      stats.reserved_bytes[0].current = figure(pool, "held_bytes");
      stats.reserved_bytes[0].peak = figure(pool, "peak_held_bytes");
    }
    Lock lock(mutex);
    stats.allocation[0] = stats.active[0] = device.count;
    stats.allocated_bytes[0] = stats.active_bytes[0] = device.allocated;
    stats.requested_bytes[0] = device.requested;
    stats.num_ooms = device.out_of_memory_errors;
    stats.max_split_size = -1;
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex index) override {
    Device &device = devices.at(index);
    Lock lock(mutex);
    for (auto *stat : {&device.count, &device.allocated, &device.requested}) stat->reset_accumulated();
    device.out_of_memory_errors = 0;
  }
  void resetPeakStats(DeviceIndex index) override {
    Device &device = devices.at(index);
    if (umpool_pool *pool = device.pool) check(umpool_reset_peaks(pool));
    Lock lock(mutex);
    for (auto *stat : {&device.count, &device.allocated, &device.requested}) stat->reset_peak();
  }

  // PyTorch calls this just before it starts to capture on the current stream.
  void beginAllocateToPool(DeviceIndex index, MempoolId_t id, std::function<bool(cudaStream_t)>) override {
    umpool_pool *pool = pool_of(index);
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream(index);
    end_failed_captures(index);
    std::unique_lock lock(mutex);
    GraphPool &graph_pool = devices[index].graph_pools[id];
    TORCH_CHECK(!graph_pool.capturing, "umpool: a graph is already being captured into this pool");
    graph_pool.graphs++, graph_pool.capturing = stream, graph_pool.starter = std::this_thread::get_id();
    devices[index].captures++;
    auto scope = graph_pool.scope;
    lock.unlock();
    check(umpool_begin_capture(pool, stream, scope.get()));
  }
  void endAllocateToPool(DeviceIndex index, MempoolId_t id) override {
    std::unique_lock lock(mutex);
    auto found = devices.at(index).graph_pools.find(id);
    if (found == devices[index].graph_pools.end() || !found->second.capturing) return;
    cudaStream_t stream = *std::exchange(found->second.capturing, std::nullopt);
    devices[index].captures--;
    lock.unlock();
    check(umpool_end_capture(devices[index].pool, stream));
  }
  void releasePool(DeviceIndex index, MempoolId_t id) override {
    Lock lock(mutex);
    auto &graph_pools = devices.at(index).graph_pools;
    auto found = graph_pools.find(id);
    if (found != graph_pools.end() && --found->second.graphs == 0 && !found->second.capturing) graph_pools.erase(found);
  }

  std::string name() override { return "umpool"; }
  bool isHistoryEnabled() override { return false; }
  void createOrIncrefPool(DeviceIndex, MempoolId_t, std::shared_ptr<CUDAAllocator>) override { unsupported("torch.cuda.MemPool"); }
  bool checkPoolLiveAllocations(DeviceIndex, MempoolId_t, const std::unordered_set<void *> &) override { unsupported(TREES); }
  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex, MempoolId_t) override { unsupported(TREES); }
  caching::SnapshotInfo snapshot(MempoolId_t, bool) override { unsupported(HISTORY); }
  void recordHistory(bool enabled, caching::CreateContextFn, size_t, caching::RecordContext, bool,
                     const std::vector<std::string> &) override {
    if (enabled) unsupported(HISTORY);
  }
  caching::ShareableHandle shareIpcHandle(void *) override { unsupported(SHARING); }
  std::shared_ptr<void> getIpcDevPtr(std::string) override { unsupported(SHARING); }
};
}  // namespace

// Gives NULL, or why it failed.
extern "C" const char *umpool_torch_install() {
  static std::string failure;
  try {
    plug::changeCurrentAllocator({&Allocator::instance(), [](auto *) {}});
    c10::SetAllocator(c10::DeviceType::CUDA, &Allocator::instance());
    return nullptr;
  } catch (const std::exception &error) {
    return (failure = error.what()).c_str();
  }
}
