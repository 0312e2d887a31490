"""PyTorch and CuPy on a real GPU."""

import gc
from pathlib import Path

import pytest

import umpool

pytestmark = pytest.mark.gpu
MIB = 1 << 20
LONG = 200_000_000  # cycles


@pytest.fixture
def torch():
    umpool.torch.install()
    import torch

    torch.cuda.init()
    yield torch
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.cuda.empty_cache()


@pytest.fixture
def cupy():
    umpool.cupy.install()
    import cupy

    return cupy


def block(torch, mib, value=0):
    return torch.full((mib * MIB,), value, dtype=torch.uint8, device="cuda")


def test_statistics_peaks_and_empty_cache(torch):
    cuda = torch.cuda
    before = cuda.memory_allocated()
    tensor = block(torch, 300)
    assert cuda.get_allocator_backend() == "umpool"
    assert cuda.memory_allocated() == before + 300 * MIB <= cuda.memory_reserved()
    assert cuda.memory_stats()["requested_bytes.all.current"] >= 300 * MIB and "Allocated" in cuda.memory_summary()
    del tensor
    cuda.empty_cache()
    assert cuda.memory_reserved() < before + 300 * MIB <= min(cuda.max_memory_reserved(), cuda.max_memory_allocated())
    cuda.reset_peak_memory_stats()
    cuda.reset_accumulated_memory_stats()
    assert (cuda.max_memory_allocated(), cuda.max_memory_reserved()) == (before, cuda.memory_reserved())
    assert cuda.memory_stats()["allocation.all.allocated"] == 0


def test_out_of_memory_is_explained_and_work_goes_on(torch):
    with pytest.raises(torch.OutOfMemoryError, match=r"asked for 1\.00 TiB, with .* live"):
        block(torch, 1 << 20)
    torch.cuda.set_per_process_memory_fraction(0.01)
    with pytest.raises(torch.OutOfMemoryError, match="a limit of"):
        block(torch, 4096)
    assert torch.cuda.get_per_process_memory_fraction() == 0.01
    assert block(torch, 1, 1).sum().item() == MIB and torch.cuda.memory_stats()["num_ooms"] >= 2


@pytest.mark.parametrize("records", [True, False])
def test_record_stream_protects_a_reader(torch, records):
    side, tensor = torch.cuda.Stream(), block(torch, 64, 1)
    copy = torch.empty_like(tensor)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG)
        copy.copy_(tensor)
    if records:
        tensor.record_stream(side)
    del tensor
    later = [block(torch, 64, 2) for _ in range(4)]
    torch.cuda.synchronize()
    assert bool((copy == 1).all()) == records and later


def test_cudnn_benchmark(torch):
    conv, images = torch.nn.Conv2d(16, 32, 3).cuda(), torch.randn(8, 16, 64, 64, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        result = conv(images)
        result.sum().backward()
    torch.testing.assert_close(result.cpu(), conv.cpu()(images.cpu()), atol=1e-3, rtol=1e-3)


def test_graphs_replay_share_a_pool_and_give_it_back(torch):
    source, graphs, outputs, held = block(torch, 200, 1), [torch.cuda.CUDAGraph() for _ in range(2)], [], []
    handle = torch.cuda.graph_pool_handle()
    for step, graph in enumerate(graphs):
        with torch.cuda.graph(graph, pool=handle):
            outputs.append(((source + step) * 2).max())
        held.append(torch.cuda.memory_reserved())
    assert held[1] - held[0] < 100 * MIB
    others = [block(torch, 200, 9) for _ in range(4)]
    source.fill_(3)
    for graph in graphs:
        graph.replay()
    assert [output.item() for output in outputs] == [6, 8] and all(other.min() == 9 for other in others)
    del graph, graphs, outputs, others, source
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < held[0] - 400 * MIB


def test_a_failed_capture_does_not_keep_streams_from_sharing_a_cap(python):
    script = """
import contextlib, torch
torch.cuda.set_per_process_memory_fraction((800 << 20) / torch.cuda.mem_get_info()[1])
one = torch.ones(1, device="cuda")
with contextlib.suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
    (one + 1).item()
for _ in range(3):
    with torch.cuda.stream(torch.cuda.Stream()):
        print(torch.empty(500 << 20, dtype=torch.uint8, device="cuda").numel() >> 20)
"""
    result = python(script, "-m", "umpool", "run")
    assert (result.returncode, result.stdout) == (0, "500\n" * 3), result.stderr


def test_compile(torch):
    def function(x):
        return (x.sin() * 2).sum()

    x = torch.randn(1000, device="cuda")
    torch.testing.assert_close(torch.compile(function)(x), function(x))


def test_nccl_all_reduce(torch, tmp_path):
    torch.distributed.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    tensor = torch.arange(1 << 22, device="cuda", dtype=torch.float32)
    torch.distributed.all_reduce(tensor)
    assert tensor[-1].item() == (1 << 22) - 1
    torch.distributed.destroy_process_group()


def test_cupy_shares_the_pool_and_has_its_own_error(torch, cupy):
    pool = umpool.device_pool(0)
    block(torch, 500)
    held = pool.stats()["held_bytes"]
    # What PyTorch has freed goes to CuPy only when the pool is full.
    pool.set_limit(held)
    array = cupy.ones(400 * MIB, dtype=cupy.uint8)
    pool.set_limit(None)
    assert pool.stats()["held_bytes"] <= held and pool.stats()["live_bytes"] >= 400 * MIB
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(1 << 40, dtype=cupy.uint8)
    assert int(array.max()) == 1


def test_cupy_frees_to_the_arrays_own_stream(torch, cupy):
    first, second = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    with first, torch.cuda.stream(torch.cuda.ExternalStream(first.ptr)):
        array, copy = cupy.ones(64 * MIB, dtype=cupy.uint8), cupy.zeros(64 * MIB, dtype=cupy.uint8)
        torch.cuda._sleep(LONG)
        copy[:] = array
        address = array.data.ptr
        del array
    with second:
        later = [cupy.full(64 * MIB, 2, dtype=cupy.uint8) for _ in range(4)]
    cupy.cuda.Device().synchronize()
    assert int(copy.max()) == 1 and address not in [array.data.ptr for array in later]
    with first:
        assert cupy.empty(64 * MIB, dtype=cupy.uint8).data.ptr == address


def test_run_reaches_child_processes(python):
    script = """
import torch
def report():
    print(torch.cuda.get_allocator_backend(), torch.ones(2, device="cuda").sum().item(), flush=True)
if __name__ == "__main__":
    report()
    child = torch.multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
"""
    result = python(script, "-m", "umpool", "run")
    assert (result.returncode, result.stdout) == (0, "umpool 2.0\n" * 2), result.stderr


def test_a_child_that_is_not_on_umpool_opens_a_tensor(python):
    script = """
import torch
def report(tensor):
    print(torch.cuda.get_allocator_backend(), tensor.sum().item(), flush=True)
if __name__ == "__main__":
    import umpool
    umpool.torch.install()
    child = torch.multiprocessing.get_context("spawn").Process(target=report, args=(torch.ones(2, device="cuda"),))
    child.start()
    child.join()
"""
    result = python(script)
    assert (result.returncode, result.stdout) == (0, "native 2.0\n"), result.stderr


@pytest.mark.parametrize("command", ["torchrun --standalone", "accelerate launch", "pytest -qs"])
def test_run_takes_a_console_script(python, command):
    script = "import torch\ndef test(): pass\ntorch.ones(1).cuda()\nprint('on', torch.cuda.get_allocator_backend())"
    result = python(script, "-m", "umpool", "run", *command.split())
    assert result.returncode == 0 and "on umpool" in result.stdout, result.stderr


def test_a_graph_keeps_pinned_memory_that_it_copies(torch):
    graph, source, target = torch.cuda.CUDAGraph(), torch.ones(MIB, dtype=torch.uint8).pin_memory(), block(torch, 1)
    with torch.cuda.graph(graph):
        target.copy_(source, non_blocking=True)
    del source
    torch.cuda.synchronize()
    later = [torch.full((MIB,), 2, dtype=torch.uint8).pin_memory() for _ in range(4)]
    graph.replay()
    assert target.max().item() == 1 and umpool.stats()["pinned"]["live_bytes"] >= len(later) * MIB


def test_a_private_pool_gets_the_pools_cache(torch):
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + 700 * MIB) / torch.cuda.mem_get_info()[1]
    )
    block(torch, 600)
    failures = torch.cuda.memory_stats()["num_ooms"]
    with torch.cuda.use_mem_pool(_pool := torch.cuda.MemPool()):
        assert block(torch, 600, 1).max().item() == 1
    assert torch.cuda.memory_stats()["num_ooms"] == failures


def test_the_example_runs(python):
    result = python((Path(__file__).parents[1] / "examples/train.py").read_text())
    assert result.returncode == 0 and "peak_held_bytes" in result.stdout, result.stderr
