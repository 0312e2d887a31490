// The native allocator, and the ability to open tensors that a process on umpool has sent.
#pragma once
#include "forwarder.h"
#include "library.h"

namespace umpool {
class Receiver : public Forwarder {
  struct Dropped {
    umpool_pool *pool;
    void *block;
  };
  std::mutex mutex;
  // Blocks that stay open until their device can be waited for, which a capture rules out.
  std::vector<Dropped> dropped;

  // PyTorch lets go of a block before it waits for the work on it, since closing the driver's own handles waits too.
  void close_dropped(std::optional<Dropped> another = std::nullopt) {
    auto open = locked(mutex, [&] { return std::exchange(dropped, {}); });
    if (another) open.push_back(*another);
    for (Dropped each : open)
      if (umpool_private_synchronize(each.pool)) (void)umpool_ipc_close(each.block);
      else locked(mutex, [&] { dropped.push_back(each); });
  }

 public:
  using Forwarder::Forwarder;

  std::shared_ptr<void> getIpcDevPtr(std::string bytes) override {
    umpool_ipc_handle handle;
    // The native allocator's handles start with a small version number, or have 64 bytes.
    if (bytes.size() != sizeof handle || !bytes.starts_with("ump")) return native.getIpcDevPtr(std::move(bytes));
    std::memcpy(&handle, bytes.data(), sizeof handle);
    Dropped opened;
    check(umpool_device_pool(c10::cuda::current_device(), &opened.pool));
    check(umpool_ipc_open(&handle, &opened.block, nullptr));
    return {opened.block, [this, opened](void *) { is_forked ? void() : close_dropped(opened); }};
  }

  void emptyCache(Id id) override {
    close_dropped();
    native.emptyCache(id);
  }
};
}  // namespace umpool
