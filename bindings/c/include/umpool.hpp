// umpool for C++17, over umpool.h, which says what each call promises. MIT OR Apache-2.0.
//
// Everything here keeps its pool's set open. A failure throws umpool::error, or for lack of memory, a std::bad_alloc.
// The Thrust allocator is there under nvcc, and the resource for RMM where RMM's headers are.
#ifndef UMPOOL_HPP
#define UMPOOL_HPP

#include <cstddef>
#include <cstdio>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "umpool.h"

#if defined(__CUDACC__) && __has_include(<thrust/device_malloc_allocator.h>)
#define UMPOOL_HAS_THRUST 1
#include <thrust/device_malloc_allocator.h>
#endif

#if __has_include(<rmm/version_config.hpp>) && __has_include(<cuda/memory_resource>)
#include <rmm/version_config.hpp>
// Earlier releases have another interface for resources.
#if RMM_VERSION_MAJOR >= 26
#define UMPOOL_HAS_RMM 1
#include <cuda/memory_resource>
#include <cuda/stream>
#include <rmm/error.hpp>
#endif
#endif

namespace umpool {

class error : public std::runtime_error {
  umpool_error_kind kind_ = umpool_error_kind(umpool_last_error_kind());
  int native_code_ = umpool_last_native_code();

 public:
  // The calling thread's last failure.
  error() : runtime_error(umpool_last_error()) {}
  error(umpool_error_kind kind, const std::string &text) : runtime_error(text), kind_(kind), native_code_(0) {}
  umpool_error_kind kind() const noexcept { return kind_; }
  int native_code() const noexcept { return native_code_; }
};

class out_of_memory : public std::bad_alloc {
  error cause;

 public:
  const char *what() const noexcept override { return cause.what(); }
};

namespace detail {
using handler = std::function<void(std::size_t)>;

// What a handler has thrown during this thread's allocation.
inline thread_local std::exception_ptr thrown;

// The set closes first, so its handlers outlive it.
struct state {
  std::mutex mutex;
  std::list<handler> handlers;
  std::unique_ptr<umpool_set, void (*)(umpool_set *)> set{nullptr, umpool_close};
};

[[noreturn]] inline void fail() {
  if (umpool_last_error_kind() == UMPOOL_OUT_OF_MEMORY) throw out_of_memory();
  throw error();
}

inline void check(int code) {
  if (code != UMPOOL_OK) fail();
}

// For destructors, which cannot throw.
inline void report(int code) noexcept {
  if (code != UMPOOL_OK) std::fprintf(stderr, "umpool: %s\n", umpool_last_error());
}

template <class Call>
void *allocate(Call call) {
  thrown = nullptr;
  void *block = call();
  std::exception_ptr from_handler = std::exchange(thrown, nullptr);
  if (!block && from_handler) std::rethrow_exception(from_handler);
  if (!block) fail();
  return block;
}

// The stream that a CUDA handle means in this program, which may be built for per-thread default streams.
inline void *meant(void *stream) noexcept {
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
  if (!stream) return reinterpret_cast<void *>(2);
#endif
  return stream;
}
}  // namespace detail

// While it lives, traces note its name with each block that its thread allocates. Labels nest.
class label {
 public:
  explicit label(const char *name) { detail::check(umpool_label_push(name)); }
  label(const label &) = delete;
  label &operator=(const label &) = delete;
  ~label() { detail::report(umpool_label_pop()); }
};

// One pool. Copies are the same pool.
class pool {
  friend class pool_set;
  std::shared_ptr<detail::state> state;
  umpool_pool *handle = nullptr;

  explicit pool(std::shared_ptr<detail::state> state) : state(std::move(state)) {}

 public:
  // The process's own pool for a device, which is never closed.
  static pool of_device(std::uint32_t device) {
    static auto *lasting = new std::shared_ptr<detail::state>(std::make_shared<detail::state>());
    pool found(*lasting);
    detail::check(umpool_device_pool(device, &found.handle));
    return found;
  }

  umpool_pool *get() const noexcept { return handle; }
  // Such as "cuda device".
  std::string_view memory() const noexcept { return umpool_memory(handle); }

  [[nodiscard]] void *allocate(std::size_t size, std::size_t align = 0) const {
    return detail::allocate([&] { return umpool_alloc(handle, size, align); });
  }
  [[nodiscard]] void *allocate_async(std::size_t size, void *stream, std::size_t align = 0) const {
    return detail::allocate([&] { return umpool_alloc_async(handle, size, align, stream); });
  }
  void deallocate(void *block) const { detail::check(umpool_free(handle, block)); }
  void deallocate_async(void *block, void *stream) const { detail::check(umpool_free_async(handle, block, stream)); }
  void record_use(void *block, void *stream) const { detail::check(umpool_record_use(handle, block, stream)); }

  void trim(std::size_t keep_bytes = 0) const { detail::check(umpool_trim(handle, keep_bytes)); }
  void sleep(bool keep_contents = true) const { detail::check(umpool_sleep(handle, keep_contents)); }
  void wake() const { detail::check(umpool_wake(handle)); }
  void set_limit(std::size_t bytes) const { detail::check(umpool_set_limit(handle, bytes)); }
  std::uint64_t stat(const char *name) const {
    std::uint64_t value;
    detail::check(umpool_stat(handle, name, &value));
    return value;
  }

  // The handler gets the size of the request. If it throws and the request still fails, that is what the caller catches.
  void on_out_of_memory(std::function<void(std::size_t)> handler) const {
    auto call = [](std::size_t size, void *handler) {
      try {
        (*static_cast<detail::handler *>(handler))(size);
      } catch (...) {
        detail::thrown = std::current_exception();
      }
    };
    std::lock_guard<std::mutex> lock(state->mutex);
    detail::check(umpool_on_out_of_memory(handle, call, &state->handlers.emplace_back(std::move(handler))));
  }

  friend bool operator==(const pool &a, const pool &b) noexcept { return a.handle == b.handle; }
  friend bool operator!=(const pool &a, const pool &b) noexcept { return a.handle != b.handle; }
};

// The open pools of a config. They close when the last copy of this, and of everything made from it, is gone.
class pool_set {
  std::shared_ptr<detail::state> state = std::make_shared<detail::state>();

  template <class Open>
  explicit pool_set(Open open) {
    umpool_set *set;
    detail::check(open(&set));
    state->set.reset(set);
  }

 public:
  static pool_set from_text(const std::string &config) {
    return pool_set([&](umpool_set **out) { return umpool_open(config.c_str(), out); });
  }
  // No path means the file that UMPOOL_CONFIG names.
  static pool_set from_file(const char *path = nullptr) {
    return pool_set([&](umpool_set **out) { return umpool_open_file(path, out); });
  }
  // The same in a context of your own, of the driver "cuda" or "opencl".
  static pool_set from_text(const std::string &config, const char *driver, void *context) {
    return pool_set([&](umpool_set **out) { return umpool_open_in(config.c_str(), driver, context, out); });
  }
  static pool_set from_file(const char *path, const char *driver, void *context) {
    return pool_set([&](umpool_set **out) { return umpool_open_file_in(path, driver, context, out); });
  }

  umpool_set *get() const noexcept { return state->set.get(); }

  pool operator[](const std::string &name) const {
    pool found(state);
    detail::check(umpool_get(get(), name.c_str(), &found.handle));
    return found;
  }
};

// Owns a block. One that was allocated on a stream is freed on it, so the stream must outlive it.
class block {
  struct deleter {
    pool from;
    bool has_stream;
    void *stream;
    void operator()(void *bytes) const noexcept {
      detail::report(has_stream ? umpool_free_async(from.get(), bytes, stream) : umpool_free(from.get(), bytes));
    }
  };
  std::unique_ptr<void, deleter> bytes;
  std::size_t length;

  block(void *bytes, std::size_t size, deleter free) : bytes(bytes, std::move(free)), length(size) {}

 public:
  block(const pool &from, std::size_t size, std::size_t align = 0) : block(from.allocate(size, align), size, {from, false, nullptr}) {}
  static block on_stream(const pool &from, std::size_t size, void *stream, std::size_t align = 0) {
    return block(from.allocate_async(size, stream, align), size, {from, true, stream});
  }

  template <class T = void>
  T *data() const noexcept {
    return static_cast<T *>(bytes.get());
  }
  std::size_t size() const noexcept { return bytes ? length : 0; }
  // The caller must free the result, and keep the pool open until then.
  [[nodiscard]] void *release() noexcept { return bytes.release(); }
};

// Keeps a stream attached, under the promises of umpool_stream_attach.
class attachment {
  pool to;
  void *stream;

 public:
  attachment(pool to, void *stream) : to(std::move(to)), stream(stream) { detail::check(umpool_stream_attach(this->to.get(), stream)); }
  attachment(const attachment &) = delete;
  attachment &operator=(const attachment &) = delete;
  ~attachment() { detail::report(umpool_stream_detach(to.get(), stream)); }
};

// Owns the memory of the graphs that are captured in it.
class scope {
  std::unique_ptr<umpool_scope, void (*)(umpool_scope *)> handle{umpool_scope_create(), umpool_scope_destroy};

 public:
  umpool_scope *get() const noexcept { return handle.get(); }
};

// Announces a capture for as long as it lives. Make it just before the capture begins.
class capture {
  pool to;
  void *stream;

 public:
  capture(pool to, void *stream, const scope &in = scope()) : to(std::move(to)), stream(stream) {
    detail::check(umpool_begin_capture(this->to.get(), stream, in.get()));
  }
  capture(const capture &) = delete;
  capture &operator=(const capture &) = delete;
  ~capture() { detail::report(umpool_end_capture(to.get(), stream)); }
};

// For std::pmr containers. It refuses memory that the host cannot simply touch.
class memory_resource : public std::pmr::memory_resource {
  pool from;

  void *do_allocate(std::size_t size, std::size_t align) override { return from.allocate(size, align); }
  void do_deallocate(void *block, std::size_t, std::size_t) override { detail::report(umpool_free(from.get(), block)); }
  bool do_is_equal(const std::pmr::memory_resource &other) const noexcept override {
    auto *ours = dynamic_cast<const memory_resource *>(&other);
    return ours && ours->from == from;
  }

 public:
  explicit memory_resource(pool from) : from(std::move(from)) {
    std::string_view memory = this->from.memory(), kind = memory.substr(memory.rfind(' ') + 1);
    if (kind == "device" || kind == "coarse")
      throw error(UMPOOL_UNSUPPORTED, "pool `" + std::string(umpool_pool_name(this->from.get())) + "`: containers cannot live in " +
                                          std::string(memory) + " memory");
  }
};

#ifdef UMPOOL_HAS_THRUST
// For thrust::device_vector, and for an algorithm's scratch memory: thrust::cuda::par(allocator).on(stream).
// It allocates and frees in the order of its stream.
template <class T = char>
class thrust_allocator : public thrust::device_malloc_allocator<T> {
  template <class>
  friend class thrust_allocator;
  pool from;
  void *stream;

  static pool of_current_device() {
    int device = 0;
    if (cudaError_t code = cudaGetDevice(&device)) throw error(UMPOOL_UNAVAILABLE, cudaGetErrorString(code));
    return pool::of_device(device);
  }

 public:
  using pointer = thrust::device_ptr<T>;
  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;
  using is_always_equal = std::false_type;
  template <class U>
  struct rebind {
    using other = thrust_allocator<U>;
  };

  thrust_allocator() : thrust_allocator(of_current_device()) {}
  thrust_allocator(pool from, cudaStream_t stream = nullptr) : from(std::move(from)), stream(detail::meant(stream)) {}
  thrust_allocator(const thrust_allocator &other) : from(other.from), stream(other.stream) {}
  template <class U>
  thrust_allocator(const thrust_allocator<U> &other) : from(other.from), stream(other.stream) {}
  thrust_allocator &operator=(const thrust_allocator &other) { return from = other.from, stream = other.stream, *this; }
  ~thrust_allocator() {}

  pointer allocate(std::size_t count) {
    if (count > SIZE_MAX / sizeof(T)) throw std::bad_array_new_length();
    return pointer(static_cast<T *>(from.allocate_async(count * sizeof(T), stream, alignof(T))));
  }
  void deallocate(pointer block, std::size_t) noexcept { detail::report(umpool_free_async(from.get(), block.get(), stream)); }

  bool operator==(const thrust_allocator &other) const noexcept { return from == other.from && stream == other.stream; }
  bool operator!=(const thrust_allocator &other) const noexcept { return !(*this == other); }
};
#endif

#ifdef UMPOOL_HAS_RMM
// A resource for RMM, and for CCCL's containers. It throws rmm::out_of_memory, which RMM's adaptors look for.
class rmm_resource {
  static constexpr std::size_t ALIGNMENT = 256;
  pool from;

  template <class Call>
  static void *translating(Call call) {
    try {
      return call();
    } catch (const out_of_memory &shortage) {
      throw rmm::out_of_memory(shortage.what());
    }
  }

 public:
  explicit rmm_resource(pool from) : from(std::move(from)) {}

  [[nodiscard]] void *allocate(cuda::stream_ref stream, std::size_t size, std::size_t align = ALIGNMENT) {
    return translating([&] { return from.allocate_async(size, detail::meant(stream.get()), align); });
  }
  void deallocate(cuda::stream_ref stream, void *block, std::size_t, std::size_t = ALIGNMENT) noexcept {
    detail::report(umpool_free_async(from.get(), block, detail::meant(stream.get())));
  }
  [[nodiscard]] void *allocate_sync(std::size_t size, std::size_t align = ALIGNMENT) {
    return translating([&] { return from.allocate(size, align); });
  }
  // As on RMM's own pools, work may still be pending on the default stream.
  void deallocate_sync(void *block, std::size_t, std::size_t = ALIGNMENT) noexcept {
    detail::report(umpool_free_async(from.get(), block, detail::meant(nullptr)));
  }

  bool operator==(const rmm_resource &other) const noexcept { return from == other.from; }
  bool operator!=(const rmm_resource &other) const noexcept { return from != other.from; }
  friend void get_property(const rmm_resource &, cuda::mr::device_accessible) noexcept {}
};
#endif

}  // namespace umpool

#endif
