// umpool.hpp under the real Thrust and RMM, on a GPU. `libraries.sh` builds and runs it.
#undef NDEBUG
#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <cassert>
#include <rmm/cuda_stream.hpp>
#include <rmm/device_buffer.hpp>
#include <rmm/device_uvector.hpp>
#include <rmm/exec_policy.hpp>
#include <rmm/mr/failure_callback_resource_adaptor.hpp>
#include <rmm/mr/per_device_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <rmm/mr/statistics_resource_adaptor.hpp>
#include <umpool.hpp>

static_assert(cuda::mr::resource_with<umpool::rmm_resource, cuda::mr::device_accessible>);

__global__ void write_late(int *to, int value) {
  for (long start = clock64(); clock64() - start < 20000000;) {
  }
  *to = value;
}

static void thrust_sorts(const umpool::pool &pool) {
  rmm::cuda_stream stream;
  for (int count = 1000; count < 5000000; count *= 7) {
    thrust::device_vector<int, umpool::thrust_allocator<int>> keys(count, umpool::thrust_allocator<int>(pool));
    thrust::sequence(keys.rbegin(), keys.rend());
    umpool::thrust_allocator<> scratch(pool, stream.value());
    thrust::sort(thrust::cuda::par(scratch).on(stream.value()), keys.begin(), keys.end());
    auto copy = keys;
    copy.resize(count + 1, -1);
    assert(copy[0] == 0 && copy[count - 1] == count - 1 && copy[count] == -1 && pool.stat("live_blocks") == 2);
  }
  thrust::device_vector<int, umpool::thrust_allocator<int>> by_default(100, 3);
  assert(thrust::reduce(by_default.begin(), by_default.end()) == 300 && umpool::pool::of_device(0).stat("live_blocks") == 1);
}

static void rmm_uses_it(const umpool::pool &pool) {
  umpool::rmm_resource resource(pool);
  rmm::cuda_stream one, two;
  rmm::mr::statistics_resource_adaptor counted(resource);
  auto before = rmm::mr::set_current_device_resource(counted);
  {
    rmm::device_uvector<int> keys(1 << 20, one);
    thrust::sequence(rmm::exec_policy(one), keys.begin(), keys.end(), 1 << 20, -1);
    thrust::sort(rmm::exec_policy(one), keys.begin(), keys.end());
    keys.resize(1 << 21, one);
    assert(keys.element(5, one) == 6 && pool.stat("live_bytes") == 8 << 20 && counted.get_bytes_counter().value == 8 << 20);
  }
  for (int round = 0; round < 10; round++) {
    {
      rmm::device_uvector<int> early(1 << 22, one);
      write_late<<<1, 1, 0, one.value()>>>(early.data(), -1);
    }
    rmm::device_uvector<int> late(1 << 22, two);
    late.set_element(0, round, two);
    cudaDeviceSynchronize();
    assert(late.element(0, two) == round);
  }
  rmm::mr::set_current_device_resource(before);

  int failures = 0;
  auto count = [](std::size_t, void *failures) { return ++*static_cast<int *>(failures) < 2; };
  rmm::mr::failure_callback_resource_adaptor<> watched(resource, count, &failures);
  try {
    rmm::device_buffer(2ul << 30, one, watched);
    assert(false);
  } catch (const rmm::out_of_memory &error) {
    assert(failures == 2 && std::string(error.what()).find("pool `main`") != std::string::npos);
  }
  rmm::mr::pool_memory_resource theirs(resource, 64 << 20);
  rmm::device_buffer inside(1 << 20, one, theirs);
  assert(pool.stat("live_bytes") == 64 << 20);
}

int main() {
  umpool::pool pool = umpool::pool_set::from_text("providers.gpu.kind = 'cuda'\npools.main.limit = '1GiB'")["main"];
  thrust_sorts(pool);
  rmm_uses_it(pool);
  assert(pool.stat("live_blocks") == 0 && cudaDeviceSynchronize() == cudaSuccess);
  std::puts("passed");
}
