// Times an allocation and its free through PyTorch's C++ interface, whichever allocator is behind it.
#include <c10/cuda/CUDACachingAllocator.h>

#include <barrier>
#include <chrono>
#include <cmath>
#include <random>
#include <thread>

// Each thread replaces random blocks among `live`, of log-uniform sizes.
// For each warm round, `times` gets the nanoseconds for one pair, over all threads.
extern "C" void time_pairs(int threads, bool own_streams, int live, double least, double most, int rounds, double *times) {
  using Clock = std::chrono::steady_clock;
  constexpr int COLD_ROUNDS = 2, STEPS = 4096;
  const int pairs = 200'000 / threads;
  std::vector<Clock::time_point> marks;
  std::barrier together(threads, [&]() noexcept { marks.push_back(Clock::now()); });
  std::vector<std::thread> workers;
  for (int number = 0; number < threads; number++)
    workers.emplace_back([&, number] {
      C10_CUDA_CHECK(cudaSetDevice(0));
      if (own_streams) c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromPool());
      std::mt19937 chance(number);
      std::uniform_real_distribution<double> exponent(std::log(least), std::log(most));
      std::vector<std::pair<int, size_t>> steps(STEPS);
      for (auto &step : steps) step = {chance() % live, std::llround(std::exp(exponent(chance)))};
      c10::Allocator *allocator = c10::cuda::CUDACachingAllocator::get();
      std::vector<c10::DataPtr> blocks(live);
      for (int round = 0; round < COLD_ROUNDS + rounds; round++) {
        for (int pair = 0; pair < pairs; pair++) {
          auto [place, size] = steps[pair % STEPS];
          blocks[place].clear();
          blocks[place] = allocator->allocate(size);
        }
        together.arrive_and_wait();
      }
    });
  for (auto &worker : workers) worker.join();
  for (int round = COLD_ROUNDS; round < COLD_ROUNDS + rounds; round++)
    *times++ = std::chrono::duration<double, std::nano>(marks[round] - marks[round - 1]).count() / (pairs * threads);
}
