// umpool's C library, with the calls that it has for this package alone.
#pragma once
#include <umpool.h>

#include "pytorch.h"

namespace umpool {
struct Span {
  uintptr_t address;
  size_t size;
  uintptr_t end() const { return address + size; }
  auto operator<=>(const Span &) const = default;
};
// Held memory: one chunk, or pages side by side.
struct Holding {
  Span span;
  bool is_small;
};
// Free memory that no trim can release.
struct Stranded {
  size_t bytes, holes;
};
struct Account {
  size_t held_bytes, peak_held_bytes, limit_bytes;
  uint64_t provider_calls, shortages;
};

extern "C" {
// The first call makes it, in the context of this device.
int umpool_private_pinned_pool(uint32_t device, umpool_pool **out);
// umpool_alloc_owned, if that is quick. It takes no memory from the driver, and sets no error.
void *umpool_private_take_cached(umpool_pool *, size_t size, size_t align, void *stream, umpool_client);
// Tells `--explain` of a request that has failed outside the device's pool.
void umpool_private_note_failure(uint32_t device, size_t size, void *stream);
// It takes no lock.
Account umpool_private_account(umpool_pool *);
// In large holdings, and in small ones. Gives false if the pool's kind cannot tell.
bool umpool_private_stranded(umpool_pool *, Stranded out[2]);
// Has umpool_private_settled name this live block, once it is freed and its recorded uses are done.
int umpool_private_watch(umpool_pool *, void *block);
// Waits for every stream that can reach the pool's memory. Gives false if it cannot, as during a capture.
bool umpool_private_synchronize(umpool_pool *);

// Each of these gives a list, item by item. Holdings and live blocks come in address order.
int umpool_private_settled(umpool_pool *, void (*sink)(void *, void *), void *user);
int umpool_private_holdings(umpool_pool *, void (*sink)(void *, Holding), void *user);
int umpool_private_blocks(umpool_pool *, void (*sink)(void *, Span), void *user);
// Where the bytes of a stitched block lie in the holdings. Any other block has no pieces.
int umpool_private_pieces(umpool_pool *, void *block, void (*sink)(void *, Span), void *user);
}

inline void check(int status) { TORCH_CHECK(status == 0, "umpool: ", umpool_last_error()); }

// One of the lists. It is empty in a forked child.
template <class Item, class Call, class... Arguments>
std::vector<Item> list(Call call, Arguments... arguments) {
  std::vector<Item> items;
  (void)call(arguments..., [](void *user, Item item) { static_cast<std::vector<Item> *>(user)->push_back(item); }, &items);
  return items;
}

// To the pool, the NULL stream is that of the current context, which need not be of the stream's device.
inline bool record_use(umpool_pool *pool, void *block, CUDAStream stream) try {
  if (stream.stream()) return umpool_record_use(pool, block, stream) == 0;
  c10::cuda::CUDAGuard on_its_device(stream.device_index());
  (void)is_capturing(nullptr);  // a thread's first call gives it a context
  return umpool_record_use(pool, block, nullptr) == 0;
} catch (const c10::Error &) {
  return false;
}
}  // namespace umpool
