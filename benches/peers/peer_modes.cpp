// Harder variants of peer_replay.cpp, over the same peers. usage: peer_modes MODE LABEL TRACE.csv...
//   plain    peer_replay.cpp itself
//   bare     the same, with no stream attached
//   slowest  the slowest call of a second pass
//   pressure ballast fills the device, and a bisection finds the least free memory in which two passes complete
//   growth   one thread's slowest cached call, while another grows the pool by 8 GiB in 1, 8 or 128 blocks
//   kernels  a kernel writes each whole block; the time per call includes the device's work
//   varied   each size of 1 MiB or more is scaled by a new factor from 0.8 to 1.2 on every pass
//   threads  1, 4 and 16 threads, each on its own stream, replace random blocks of 256 B to 4 MiB among 256
#define main plain_main
#include "peer_replay.cpp"
#undef main

#include <atomic>
#include <barrier>
#include <cmath>
#include <random>
#include <thread>
#include <utility>

using Clock = std::chrono::steady_clock;
static double ns_since(Clock::time_point began) { return std::chrono::duration<double, std::nano>(Clock::now() - began).count(); }

static const char FILL_PTX[] = R"(
.version 7.0
.target sm_50
.address_size 64
.visible .entry fill(.param .u64 data, .param .u64 count) {
  .reg .pred %done; .reg .b32 %r<4>; .reg .b64 %start, %count, %i, %step, %at;
  ld.param.u64 %start, [data]; ld.param.u64 %count, [count];
  mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mov.u32 %r2, %tid.x; mov.u32 %r3, %nctaid.x;
  mad.lo.u32 %r0, %r0, %r1, %r2; cvt.u64.u32 %i, %r0; mul.wide.u32 %step, %r1, %r3;
LOOP:
  setp.ge.u64 %done, %i, %count; @%done ret;
  mad.lo.u64 %at, %i, 16, %start; st.global.v4.u32 [%at], {%r0, %r0, %r0, %r0};
  add.u64 %i, %i, %step; bra LOOP;
})";
static CUfunction fill;

static void launch(void* block, const Op& op) {
  size_t count = op.size / 16;
  void* arguments[] = {&block, &count};
  unsigned grid = std::clamp<size_t>(count / 256, 1, 2048);
  if (cuLaunchKernel(fill, grid, 1, 1, 256, 1, 1, 0, streams[op.stream], arguments, nullptr)) exit(4);
}

static Trace vary(Trace trace, unsigned pass) {
  size_t live = trace.peak_live = 0;
  for (auto& op : trace.ops) {
    size_t mixed = (op.size + pass * 0x632be59bd9b4e019) * 0x9e3779b97f4a7c15;
    if (op.size >= 1 << 20) op.size *= 0.8 + 0.4 * (((mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9) >> 40) / (1 << 24);
    trace.peak_live = std::max(trace.peak_live, live += op.alloc ? op.size : -op.size);
  }
  return trace;
}

template <class AfterAlloc> double whole_pass_ns(Peer& peer, const Trace& trace, AfterAlloc after_alloc) {
  std::vector<void*> blocks(trace.slots);
  auto began = Clock::now();
  for (auto& op : trace.ops) {
    if (!op.alloc) peer.put(blocks[op.slot], op.size, streams[op.stream]);
    else if ((blocks[op.slot] = peer.get(op.size, streams[op.stream]))) after_alloc(blocks[op.slot], op);
    else throw std::bad_alloc();
  }
  if (cudaDeviceSynchronize()) exit(5);
  return ns_since(began);
}

static std::string name_of(const std::string& path) { return path.substr(path.rfind('/') + 1); }

// No peer gives memory back unasked, so what is held after the last pass is the peak.
static void replay(const std::string& mode, const char* label, const std::string& path) {
  Trace trace = read_trace(path.c_str());
  size_t base = device_used(), peak_live = 0;
  Peer peer;
  std::vector<double> times;
  for (unsigned pass = 0; pass < (mode == "varied" ? 6 : 2); pass++) {
    Trace now = mode == "varied" ? vary(trace, pass) : trace;
    peak_live = std::max(peak_live, now.peak_live);
    times.push_back(mode == "varied" ? whole_pass_ns(peer, now, [](void*, const Op&) {}) : whole_pass_ns(peer, now, launch));
  }
  std::sort(times.begin() + 1, times.end());
  printf("%-12s %-26s held/live %.3f  cold %5.0f ms  warm %5.0f ns\n", label, name_of(path).c_str(),
         double(device_used() - base) / peak_live, times[0] / 1e6, times[times.size() / 2] / trace.ops.size());
  fflush(stdout);
}

static void slowest(const char* label, const std::string& path) {
  Trace trace = read_trace(path.c_str());
  Peer peer;
  whole_pass_ns(peer, trace, [](void*, const Op&) {});
  std::vector<void*> blocks(trace.slots);
  double most = 0;
  for (auto& op : trace.ops) {
    auto began = Clock::now();
    if (op.alloc) blocks[op.slot] = peer.get(op.size, streams[op.stream]);
    else peer.put(blocks[op.slot], op.size, streams[op.stream]);
    most = std::max(most, ns_since(began));
  }
  cudaDeviceSynchronize();
  printf("%-12s %-26s slowest call %.2f ms\n", label, name_of(path).c_str(), most / 1e6);
}

static bool completes(const Trace& trace, size_t room) {
  size_t free, total;
  CUdeviceptr ballast;
  if (cuMemGetInfo(&free, &total) || cuMemAlloc(&ballast, free - room)) exit(6);
  bool has_failed = false;
  {
    Peer peer;
    std::vector<void*> blocks(trace.slots);
    // After a failure the pass goes on, with only the frees.
    for (int pass = 0; pass < 2; pass++)
      for (auto& op : trace.ops) try {
        void*& block = blocks[op.slot];
        if (op.alloc) has_failed = has_failed || !(block = peer.get(op.size, streams[op.stream]));
        else if (block) peer.put(std::exchange(block, nullptr), op.size, streams[op.stream]);
      } catch (const std::exception&) {
        has_failed = true;
      }
    cudaDeviceSynchronize();
  }
  cuMemFree(ballast);
  return !has_failed;
}

static void pressure(const char* label, const std::string& path) {
  const size_t PAGE = 2 << 20;
  Trace trace = read_trace(path.c_str());
  size_t live = trace.peak_live / PAGE, fails = live, step = live / 32;
  while (!completes(trace, (fails + step) * PAGE)) fails += step, step *= 2;
  size_t enough = fails + step;
  while (enough - fails > live / 500) {
    size_t middle = (fails + enough) / 2;
    (completes(trace, middle * PAGE) ? enough : fails) = middle;
  }
  printf("%-12s %-26s free/live %.3f\n", label, name_of(path).c_str(), double(enough * PAGE) / trace.peak_live);
}

static void growth(const char* label, unsigned count) {
  const size_t SIZE = (8ul << 30) / count;
  Peer peer;
  std::atomic<int> stage = 0;
  double most = 0;
  unsigned calls = 0, slow = 0;
  std::jthread other([&] {
    cudaFree(0);
    for (unsigned step = 0; stage < 2; step++) {
      size_t size = step % 2 ? 4 << 10 : 4 << 20;
      auto began = Clock::now();
      peer.put(peer.get(size, streams[1]), size, streams[1]);
      double took = ns_since(began);
      if (step > 1000) most = std::max(most, took), calls += 2, slow += took > 40e3;
      if (step == 1000) stage = 1;
    }
  });
  while (!stage) {}
  auto began = Clock::now();
  std::vector<void*> blocks(count);
  for (auto& block : blocks) block = peer.get(SIZE, streams[0]);
  double took = ns_since(began);
  stage = 2, other.join();
  for (auto block : blocks) peer.put(block, SIZE, streams[0]);
  cudaDeviceSynchronize();
  printf("%-12s %3u blocks in %5.1f ms  the other's calls %7u  slowest pair %6.0f us  pairs over 40 us %u\n", label, count,
         took / 1e6, calls, most / 1e3, slow);
}

static void threads(const char* label, unsigned count) {
  const unsigned LIVE = 256, STEPS = 50000;
  size_t base = device_used();
  Peer peer;
  std::barrier ready(count + 1);
  auto work = [&](unsigned index) {
    cudaFree(0);
    std::mt19937 random(index);
    std::vector<std::pair<unsigned, size_t>> steps(STEPS);
    for (auto& step : steps) step = {random() % LIVE, 256 * std::exp2(std::uniform_real_distribution(0.0, 14.0)(random))};
    std::vector<std::pair<void*, size_t>> live(LIVE);
    for (int round = 0; round < 2; round++) {
      for (auto [slot, size] : steps) {
        if (live[slot].first) peer.put(live[slot].first, live[slot].second, streams[index]);
        live[slot] = {peer.get(size, streams[index]), size};
      }
      ready.arrive_and_wait();
    }
    for (auto [block, size] : live) peer.put(block, size, streams[index]);
  };
  std::vector<std::jthread> workers;
  for (unsigned index = 0; index < count; index++) workers.emplace_back(work, index);
  ready.arrive_and_wait();
  auto began = Clock::now();
  ready.arrive_and_wait();
  printf("%-12s %2u threads  %6.2f million calls/s  held %5zu MiB\n", label, count, 2e3 * STEPS * count / ns_since(began),
         (device_used() - base) >> 20);
  workers.clear();
  cudaDeviceSynchronize();
}

int main(int argc, char** argv) {
  std::string mode = argv[1];
  attaches = mode != "bare";
  if (mode == "plain" || mode == "bare") return plain_main(argc - 1, argv + 1), 0;
  cudaFree(0);
  for (auto& s : streams) cudaStreamCreateWithFlags(&s, cudaStreamNonBlocking);
  CUmodule module;
  if (cuModuleLoadData(&module, FILL_PTX) || cuModuleGetFunction(&fill, module, "fill")) return 4;
  if (mode == "threads") for (unsigned count : {1, 4, 16}) threads(argv[2], count);
  else if (mode == "growth") for (unsigned count : {1, 8, 128}) growth(argv[2], count);
  else for (int i = 3; i < argc; i++) {
    if (mode == "slowest") slowest(argv[2], argv[i]);
    else if (mode == "pressure") pressure(argv[2], argv[i]);
    else replay(mode, argv[2], argv[i]);
  }
}
