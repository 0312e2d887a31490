// Which allocations go to one device's private pools: those of graphs, graph trees and MemPools.
// It also announces their captures to the pools, which must not wait for the device meanwhile.
#pragma once
#include <map>
#include <set>

#include "regions.h"

namespace umpool {
using Filter = std::function<bool(cudaStream_t)>;

class Routes {
  struct Route {
    MempoolId_t id;
    Filter filter;
    // The stream that the capture was announced on, if it is one.
    std::optional<cudaStream_t> capturing;
    // The thread that is about to start the capture. Until another has seen it under way, only this one can tell a
    // capture that has failed from one that is yet to start.
    std::optional<std::thread::id> starter;
    // The starter's, which holds for the threads of a backward pass too.
    Region region;
  };

  Pools &pools;
  std::atomic<bool> has_routes{false};
  std::mutex mutex;
  std::vector<Route> routes;
  // Graphs that share a private pool share a scope in each region.
  std::map<MempoolId_t, umpool_scope *> scopes;
  // Private pools that have served eager work, as those of graph trees do. PyTorch looks into these, so they stay native.
  std::set<MempoolId_t> eager;

  size_t captures_on(cudaStream_t stream) { return std::ranges::count(routes, stream, &Route::capturing); }

  void announce(umpool_pool *pool, MempoolId_t id, cudaStream_t stream) {
    bool is_region = pool != pools.all()[0];
    if (is_region && !scopes.contains(id)) scopes[id] = umpool_scope_create();
    check(umpool_begin_capture(pool, stream, is_region ? scopes[id] : nullptr));
  }

  // Routes on one stream share its announcement.
  void withdraw(Route &route) {
    if (auto stream = std::exchange(route.capturing, std::nullopt); stream && !captures_on(*stream))
      for (umpool_pool *pool : pools.all()) check(umpool_end_capture(pool, *stream));
  }

 public:
  explicit Routes(Pools &pools) : pools(pools) {}

  bool any() const { return has_routes.load(std::memory_order_acquire); }

  // Lists a new pool, once it knows of the captures that are under way.
  void add(umpool_pool *pool) {
    std::lock_guard lock(mutex);
    std::set<cudaStream_t> told;
    for (Route &route : routes)
      if (route.capturing && told.insert(*route.capturing).second) announce(pool, route.id, *route.capturing);
    pools.list(pool);
  }

  // Where an allocation of a thread in this region goes. Nothing means a private pool.
  std::optional<Region> follow(cudaStream_t stream, Region region) {
    std::lock_guard lock(mutex);
    auto route = std::ranges::find_if(routes, [&](Route &route) { return route.filter(stream); });
    if (route == routes.end()) return region;
    if (route->starter && route->capturing && is_capturing(*route->capturing)) route->starter.reset();
    region = region ? region : route->region;
    return region && !eager.contains(route->id) ? std::optional(region) : std::nullopt;
  }

  // A graph opens its route just before it starts to capture on the current stream, which its filter therefore still
  // refuses. `use_mem_pool` and the warm-up of graph trees open routes too, but take that stream at once.
  void open(MempoolId_t id, Filter filter, cudaStream_t current) {
    end_failed_captures();
    std::lock_guard lock(mutex);
    bool is_refused = current && !filter(current), is_capture = is_refused || (current && is_capturing(current));
    if (!is_refused) eager.insert(id);
    if (is_capture && !captures_on(current)) {
      size_t told = 0;
      auto undo = c10::make_scope_exit([&] {
        for (umpool_pool *pool : pools.all().first(told)) (void)umpool_end_capture(pool, current);
      });
      for (umpool_pool *pool : pools.all()) announce(pool, id, current), told++;
      undo.release();
    }
    auto capturing = is_capture ? std::optional(current) : std::nullopt;
    routes.push_back({id, std::move(filter), capturing, std::this_thread::get_id(), Regions::current()});
    has_routes = true;
  }

  void close(MempoolId_t id) {
    std::lock_guard lock(mutex);
    auto route = std::ranges::find(routes, id, &Route::id);
    if (route == routes.end()) return;
    withdraw(*route);
    routes.erase(route);
    has_routes = !routes.empty();
  }

  bool has_scope(MempoolId_t id) {
    return locked(mutex, [&] { return scopes.contains(id); });
  }

  // For a private pool's last user.
  void drop_scope(MempoolId_t id) {
    std::lock_guard lock(mutex);
    if (auto gone = scopes.extract(id)) umpool_scope_destroy(gone.mapped());
  }

  // A capture that fails may never be reported as ended, and would keep the pools from waiting for the device for ever.
  void end_failed_captures() {
    std::lock_guard lock(mutex);
    auto me = std::this_thread::get_id();
    for (Route &route : routes)
      if (route.capturing && route.starter.value_or(me) == me && !is_capturing(*route.capturing)) withdraw(route);
  }
};
}  // namespace umpool
