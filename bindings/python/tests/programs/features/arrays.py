"""CuPy."""

import gc
import os

import cupy
import cupyx

MIB = 1 << 20


def ones(mib):
    return cupy.ones(mib * MIB, dtype=cupy.uint8)


def runs_out(mib):
    try:
        ones(mib)
    except cupy.cuda.memory.OutOfMemoryError:
        return True
    return False


def default_pool():
    pool = cupy.get_default_memory_pool()
    seen = [[pool.used_bytes(), pool.total_bytes(), pool.n_free_blocks(), pool.get_limit()]]
    arrays = [ones(100), cupy.empty(1000, dtype=cupy.uint8), cupy.empty(0)]
    seen.append([pool.used_bytes(), pool.total_bytes() - pool.free_bytes()])
    del arrays
    seen.append([pool.used_bytes(), pool.free_bytes() >= 100 * MIB, pool.n_free_blocks() > 0])
    pool.free_all_blocks()
    return [*seen, [pool.total_bytes(), pool.n_free_blocks()]]


def limits():
    os.environ["CUPY_GPU_MEMORY_LIMIT"] = str(300 * MIB)
    pool, seen = cupy.get_default_memory_pool(), []
    for _ in range(3):
        with cupy.cuda.Stream():
            seen.append([runs_out(200), pool.total_bytes() <= pool.get_limit()])
    _kept = ones(200)
    seen += [pool.get_limit(), runs_out(100), runs_out(102)]
    pool.set_limit(fraction=0.5)
    return [*seen, pool.get_limit(), runs_out(102), runs_out(1 << 20)]


def the_limit_is_not_pytorchs():
    import torch

    cupy.get_default_memory_pool().set_limit(100 * MIB)
    tensor = torch.ones(500 * MIB, dtype=torch.uint8, device="cuda")
    return len(tensor), runs_out(90), runs_out(110), cupy.get_default_memory_pool().used_bytes()


def garbage_is_collected():
    gc.disable()
    seen, pool, device = [], cupy.get_default_memory_pool(), cupy.cuda.Device()
    for limit, size in [(300 * MIB, 200 * MIB), (0, device.mem_info[1] // 10 * 6)]:
        pool.set_limit(limit)
        for _ in range(2):
            cycle = [cupy.empty(size, dtype=cupy.uint8)]
            cycle.append(cycle)
            del cycle
        seen.append(pool.used_bytes() // MIB == size // MIB)
        gc.collect()
    return seen


def hooks():
    class Hook(cupy.cuda.MemoryHook):
        def alloc_postprocess(self, **facts):
            seen.append(["alloc", facts["mem_size"]])

        def malloc_postprocess(self, **facts):
            seen.append(["malloc", facts["size"], facts["mem_size"], facts["mem_ptr"] > 0])

        def free_postprocess(self, **facts):
            seen.append(["free", facts["mem_size"]])

    seen = []
    with Hook():
        for size in (8 * MIB, 8 * MIB - 100):
            cupy.empty(size, dtype=cupy.uint8)
    return seen


def pinned_memory():
    pool, host = cupy.get_default_pinned_memory_pool(), cupyx.zeros_pinned(5 * MIB, dtype=cupy.uint8)
    address = host.ctypes.data
    ones(5).get(out=host)
    seen = [int(host.sum()), cupy.cuda.pinned_memory.is_memory_pinned(address), int(cupy.asarray(host.copy()).sum())]
    del host
    seen += [cupyx.empty_pinned(5 * MIB, dtype=cupy.uint8).ctypes.data == address, pool.n_free_blocks() > 0]
    cupy.cuda.Device().synchronize()
    pool.free_all_blocks()
    return [*seen, pool.n_free_blocks()]
