// umpool.hpp, on host memory and on the simulated device.
#undef NDEBUG
#include <cassert>
#include <cstring>
#include <map>
#include <numeric>
#include <optional>
#include <umpool.hpp>
#include <vector>

static const char CONFIG[] =
    "providers = { ram.kind = 'os', gpu.kind = 'sim' }\n"
    "pools.host = { provider = 'ram', limit = '8MiB' }\n"
    "pools.device = { provider = 'gpu', limit = '64MiB' }";

template <class Error, class Work>
static std::string thrown_by(Work work) {
  try {
    work();
  } catch (const Error &error) {
    return error.what();
  }
  return "";
}

static bool has(const std::string &text, const char *part) { return text.find(part) != text.npos; }

static void blocks_keep_their_pool_and_free_themselves() {
  std::optional<umpool::block> kept(umpool::block(umpool::pool_set::from_text(CONFIG)["host"], 100, 64));
  std::memset(kept->data(), 1, kept->size());
  assert(reinterpret_cast<std::uintptr_t>(kept->data()) % 64 == 0);

  umpool::pool device = umpool::pool_set::from_text(CONFIG)["device"];
  {
    umpool::attachment attached(device, nullptr);
    umpool::block first = umpool::block::on_stream(device, 1 << 20, nullptr), second = std::move(first);
    assert(!first.data() && first.size() == 0 && device.stat("live_bytes") == 1 << 20);
    second = umpool::block(device, 2 << 20);
    assert(device.stat("live_bytes") == 2 << 20);
    umpool::capture announced(device, nullptr);
    assert(umpool_stream_detach(device.get(), nullptr) == UMPOOL_INVALID_ARGUMENT);
  }
  assert(umpool_stream_detach(device.get(), nullptr) != 0 && umpool_end_capture(device.get(), nullptr) != 0);
  device.trim();
  assert(device.stat("held_bytes") == 0);
}

static void containers_live_in_a_pool() {
  auto pools = umpool::pool_set::from_text(CONFIG);
  umpool::memory_resource resource(pools["host"]), same(pools["host"]);
  {
    std::pmr::vector<int> numbers(1000, 1, &resource);
    std::pmr::map<int, std::pmr::string> names(&resource);
    names[1] = "a name that is too long to be kept inside the string";
    assert(std::accumulate(numbers.begin(), numbers.end(), 0) == 1000 && pools["host"].stat("live_blocks") == 3);
    assert(has(thrown_by<std::bad_alloc>([&] { numbers.resize(10 << 20); }), "pool `host`"));
  }
  assert(resource == same && resource != *std::pmr::new_delete_resource() && pools["host"].stat("live_blocks") == 0);
  assert(has(thrown_by<umpool::error>([&] { umpool::memory_resource{pools["device"]}; }), "pool `device`"));
}

static void errors_name_their_pool() {
  auto pools = umpool::pool_set::from_text(CONFIG);
  int foreign;
  assert(has(thrown_by<umpool::error>([&] { pools["device"].deallocate(&foreign); }), "pool `device`"));
  assert(has(thrown_by<umpool::error>([&] { pools["host"].stat("nothing"); }), "pool `host`"));
  assert(has(thrown_by<umpool::error>([&] { pools["hots"]; }), "`host`"));
  assert(has(thrown_by<umpool::error>([&] { umpool::pool_set::from_text(CONFIG, "opencl", &foreign); }), "no provider of kind opencl"));
}

static void handlers_may_throw() {
  auto pools = umpool::pool_set::from_text(CONFIG);
  std::optional<umpool::block> spare(umpool::block(pools["device"], 40 << 20));
  pools["device"].on_out_of_memory([&](std::size_t) { spare.reset(), throw std::logic_error("mine"); });
  umpool::block fitted(pools["device"], 40 << 20);
  assert(thrown_by<std::logic_error>([&] { umpool::block(pools["device"], 40 << 20); }) == "mine");

  // Through the C interface, the exception is destroyed, and the request fails as usual.
  auto alive = std::make_shared<int>();
  auto handler = [](std::size_t, void *alive) { throw *static_cast<std::shared_ptr<int> *>(alive); };
  assert(umpool_on_out_of_memory(pools["host"].get(), handler, &alive) == 0);
  for (int round = 0; round < 2; round++)
    assert(!umpool_alloc(pools["host"].get(), 9 << 20, 0) && umpool_last_error_kind() == UMPOOL_OUT_OF_MEMORY);
  assert(alive.use_count() == 1 && std::uncaught_exceptions() == 0);
}

int main() {
  (void)umpool::label("ended");
  assert(umpool_label_pop() == UMPOOL_INVALID_ARGUMENT);
  blocks_keep_their_pool_and_free_themselves();
  containers_live_in_a_pool();
  errors_name_their_pool();
  handlers_may_throw();
}
