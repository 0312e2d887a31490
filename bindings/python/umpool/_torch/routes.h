// Which allocations go to one device's private pools: those of graphs, graph trees and MemPools.
// It also announces their captures to the pool, which must not wait for the device meanwhile.
#pragma once
#include "library.h"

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
  };

  std::atomic<bool> has_routes{false};
  std::mutex mutex;
  std::vector<Route> routes;

  size_t captures_on(cudaStream_t stream) { return std::ranges::count(routes, stream, &Route::capturing); }

  // Routes on one stream share its announcement.
  void withdraw(umpool_pool *pool, Route &route) {
    if (auto stream = std::exchange(route.capturing, std::nullopt); stream && !captures_on(*stream))
      check(umpool_end_capture(pool, *stream));
  }

 public:
  bool any() const { return has_routes.load(std::memory_order_acquire); }

  bool claim(cudaStream_t stream) {
    std::lock_guard lock(mutex);
    auto route = std::ranges::find_if(routes, [&](Route &route) { return route.filter(stream); });
    if (route == routes.end()) return false;
    if (route->starter && route->capturing && is_capturing(*route->capturing)) route->starter.reset();
    return true;
  }

  // A graph opens its route just before it starts to capture on the current stream, which its filter therefore still
  // refuses. `use_mem_pool` and the warm-up of graph trees open routes too, but take that stream at once.
  void open(umpool_pool *pool, MempoolId_t id, Filter filter, cudaStream_t current) {
    end_failed_captures(pool);
    std::lock_guard lock(mutex);
    bool is_capture = current && (!filter(current) || is_capturing(current));
    if (is_capture && !captures_on(current)) check(umpool_begin_capture(pool, current, nullptr));
    routes.push_back({id, std::move(filter), is_capture ? std::optional(current) : std::nullopt, std::this_thread::get_id()});
    has_routes = true;
  }

  void close(umpool_pool *pool, MempoolId_t id) {
    std::lock_guard lock(mutex);
    auto route = std::ranges::find(routes, id, &Route::id);
    if (route == routes.end()) return;
    withdraw(pool, *route);
    routes.erase(route);
    has_routes = !routes.empty();
  }

  // A capture that fails may never be reported as ended, and would keep the pool from waiting for the device for ever.
  bool end_failed_captures(umpool_pool *pool) {
    std::lock_guard lock(mutex);
    bool has_ended = false;
    auto me = std::this_thread::get_id();
    for (Route &route : routes)
      if (route.capturing && route.starter.value_or(me) == me && !is_capturing(*route.capturing))
        withdraw(pool, route), has_ended = true;
    return has_ended;
  }
};
}  // namespace umpool
