"""Graphs, MemPools and what is built on them."""

import ctypes
import gc
import os

import torch
from common import MIB, SLOW, cap, empty, full, probe, probe_path, runs_out, scattered, start_nccl, warm_up
from torch import cuda


def mem_pools():
    outer, inner, seen = cuda.MemPool(), cuda.MemPool(), []
    with cuda.use_mem_pool(outer):
        blocks = [empty(MIB)]
        with cuda.use_mem_pool(inner):
            blocks += [empty(30 * MIB), empty(30 * MIB)]
            seen.append(inner.use_count())
        blocks.append(empty(100))
    _ordinary = empty(MIB)
    for pool in (outer, inner):
        seen.append(sorted(segment["total_size"] for segment in pool.snapshot()))
    seen.append(cuda.memory_allocated())
    del blocks, outer, inner, pool
    gc.collect(), cuda.empty_cache()
    return seen, cuda.memory_allocated(), cuda.memory_reserved()


def custom_allocator():
    taken = ctypes.c_int64.in_dll(probe(), "custom_bytes")
    allocator = cuda.memory.CUDAPluggableAllocator(probe_path(), "custom_alloc", "custom_free")
    pool = cuda.MemPool(allocator.allocator())
    with cuda.use_mem_pool(pool):
        block = empty(40 * MIB)
    _ordinary, seen = empty(40 * MIB), [taken.value]
    del block, pool
    gc.collect(), cuda.empty_cache()
    return [*seen, taken.value]


def one_limit_covers_both():
    lender, other = cuda.MemPool(use_on_oom=True), cuda.MemPool()
    cap(120 * MIB)
    blocks = []
    for pool in (lender, other):
        with cuda.use_mem_pool(pool):
            blocks.append(empty(40 * MIB))
    ordinary, address = empty(40 * MIB), blocks[0].data_ptr()
    with cuda.use_mem_pool(other):
        seen = [runs_out(lambda: empty(20 * MIB))]
    seen.append(runs_out(lambda: empty(20 * MIB)))
    blocks.clear()
    borrowed = empty(30 * MIB)
    return [
        *seen,
        borrowed.data_ptr() == address,
        runs_out(lambda: empty(30 * MIB)),
        len(ordinary),
        cuda.memory_reserved(),
    ]


def a_dead_graphs_memory_serves_others():
    cap(700 * MIB)
    graph = cuda.CUDAGraph()
    with cuda.graph(graph):
        full(600 * MIB, 1)
    seen = [runs_out(lambda: empty(600 * MIB))]
    del graph
    return [*seen, runs_out(lambda: empty(600 * MIB)), cuda.memory_stats()["num_ooms"]]


def read_on_a_side_stream(records, make):
    """`make` allocates from a private pool. Says whether a slow reader saw the right bytes."""
    side, copy, block = cuda.Stream(), full(64 * MIB, 0), make(1)
    cuda.synchronize()
    with cuda.stream(side):
        cuda._sleep(SLOW)
        copy.copy_(block)
    if records:
        block.record_stream(side)
    del block
    _later = [make(2) for _ in range(3)]
    cuda.synchronize()
    return bool((copy == 1).all())


def record_stream_in_a_mem_pool():
    def make(value):
        with cuda.use_mem_pool(pool):
            return full(64 * MIB, value)

    warm_up()
    seen = []
    for records in (True, False):
        pool = cuda.MemPool()
        seen.append(read_on_a_side_stream(records, make))
    assert seen == [True, False]
    return seen


def record_stream_in_a_graph():
    warm_up()
    seen = []
    for records in (True, False):
        graph, side, copy = cuda.CUDAGraph(), cuda.Stream(), full(64 * MIB, 0)
        with cuda.graph(graph):
            block = full(64 * MIB, 1)
            side.wait_stream(cuda.current_stream())
            with cuda.stream(side):
                cuda._sleep(SLOW)
                copy.copy_(block)
            if records:
                block.record_stream(side)
            del block
            _later = full(64 * MIB, 2)
            cuda.current_stream().wait_stream(side)
        graph.replay()
        seen.append(bool((copy == 1).all()))
    assert seen == [True, False]
    return seen


def shared_pool(sizes):
    handle, graphs, outputs = cuda.graph_pool_handle(), [], []
    for size in sizes:
        graphs.append(cuda.CUDAGraph())
        with cuda.graph(graphs[-1], pool=handle):
            outputs.append(((full(size * MIB, size % 7) + 1) * 2).max())
    for graph in graphs:
        graph.replay()
    return {"held": cuda.memory_reserved(), "last": outputs[-1].item()}


def graphs_in_ascending_size():
    return shared_pool(range(8, 257, 8))


def graphs_in_descending_size():
    return shared_pool(range(256, 0, -8))


def statistics_of_a_capture():
    seen, stream = [], cuda.Stream()
    for size in (512, MIB, MIB + 512, 10 * MIB - 512, 10 * MIB + 512):
        graph = cuda.CUDAGraph()
        with cuda.stream(stream):
            source = full(size, 1)
            readings = [cuda.memory_stats()]
            graph.capture_begin()
            output = source.clone().clone() + 1
            graph.capture_end()
        readings.append(cuda.memory_stats())
        del graph
        gc.collect(), cuda.empty_cache()
        readings.append(cuda.memory_stats())
        pool = "small_pool" if size <= MIB else "large_pool"
        keys = [f"{name}.{pool}.current" for name in ("segment", "reserved_bytes", "active", "active_bytes")]
        seen.append([[reading[key] - readings[0][key] for key in keys] for reading in readings[1:]])
        del source, output
        cuda.synchronize(), cuda.empty_cache()
    return seen


def checkpoints():
    graph = cuda.CUDAGraph()
    with cuda.graph(graph):
        outputs = [full(512, 1), full(20 * MIB, 2)]
    state, addresses = torch._C._cuda_getCheckpointState(0, graph.pool()), [output.data_ptr() for output in outputs]
    seen = [torch._C._has_Standard_Deleter(outputs[0].untyped_storage()._cdata)]
    del outputs
    seen.append(torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), set()))
    storage = torch._C._construct_storage_from_data_pointer(addresses[0], torch.device("cuda:0"), 512)
    torch._C._cuda_setCheckpointPoolState(0, state, [], [storage._cdata])
    seen += [torch._C._has_Standard_Deleter(storage._cdata), cuda.memory_allocated()]
    del storage
    seen.append(torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), {addresses[1]}))
    cuda.caching_allocator_delete(addresses[1])
    return [*seen, cuda.memory_allocated()]


def graph_trees():
    """The second path of the tree is recorded after a replay of the first, from a checkpoint."""

    def function(x, y):
        z = (x @ y).sin()
        torch._dynamo.graph_break()
        return z.cos() * 2 if z.sum() > 0 else z.exp() + 1

    seen = []
    for mode in ("reduce-overhead", "max-autotune"):
        torch.compiler.reset()
        compiled, one = torch.compile(function, mode=mode), torch.ones(64, 64, device="cuda")
        for sign in (1, 1, 1, -1, -1, 1, -1):
            torch.compiler.cudagraph_mark_step_begin()
            seen.append(round(compiled(one * sign / 64, one).sum().item()))
        manager = torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
        seen.append([manager.new_graph_id().id, manager.debug_checkpointing_counter])
    return seen


def symmetric_memory():
    from torch.distributed import _symmetric_memory

    start_nccl()
    tensor = _symmetric_memory.empty(1024, device="cuda").fill_(3)
    handle = _symmetric_memory.rendezvous(tensor, torch.distributed.group.WORLD)
    return handle.get_buffer(0, (1024,), torch.float32).sum().item()


def nccl_registration_hook():
    os.environ["TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"] = "1"
    before, seen = full(30 * MIB, 1), []
    start_nccl()
    with cuda.use_mem_pool(_pool := cuda.MemPool()):
        registered = full(4 * MIB, 5)
    for step in range(3):
        for tensor in (before, registered, scattered(lambda size, step=step: full(size, step))[0]):
            torch.distributed.all_reduce(tensor)
            seen.append(tensor.max().item())
        before = tensor = None
        cuda.empty_cache()
        before = full(30 * MIB, 7)
    seen.append(sum(segment["allocated_size"] for segment in cuda.memory_snapshot()) == cuda.memory_allocated())
    torch.distributed.destroy_process_group()
    return seen


def graphed_callables():
    torch.manual_seed(0)
    layers = [torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Dropout(0.2)).cuda() for _ in range(2)]
    samples = tuple((torch.ones(64, 512, device="cuda", requires_grad=True),) for _ in layers)
    first, second = cuda.make_graphed_callables(tuple(layers), samples)
    for step in range(4):
        second(first(torch.full((64, 512), float(step), device="cuda", requires_grad=True))).sum().backward()
    return {"held": cuda.max_memory_reserved(), "sums": [layer[0].weight.grad.sum().item() for layer in layers]}


def running_out_in_a_capture():
    graph = cuda.CUDAGraph()
    with cuda.graph(graph):
        seen, output = runs_out(lambda: empty(1 << 40)), full(MIB, 3)
    graph.replay()
    return seen, output.max().item(), cuda.memory_stats()["num_ooms"]
