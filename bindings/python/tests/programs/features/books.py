"""Statistics, snapshots and the other ways to watch the allocator."""

import collections
import ctypes
import gc
import inspect
import json
import os
import random
import threading
import warnings

import torch
from common import KIB, MIB, SLOW, cap, empty, full, probe, runs_out, scattered, warm_up
from torch import cuda
from torch.cuda import _memory_viz

# These follow from the requests alone, as long as no large block leaves a rest for the native allocator to add to it.
EXACT = ("allocation.", "allocated_bytes.", "active.", "active_bytes.", "requested_bytes.", "num_ooms")


def exact_stats():
    return {key: value for key, value in cuda.memory_stats().items() if key.startswith(EXACT)}


def check_against_snapshot():
    expected = collections.Counter()
    for segment in cuda.memory_snapshot():
        active = [block for block in segment["blocks"] if block["state"] != "inactive"]
        assert sum(block["size"] for block in segment["blocks"]) == segment["total_size"]
        assert sum(block["requested_size"] for block in active) == segment["requested_size"]
        assert sum(block["size"] for block in active) == segment["active_size"]
        for pool in ("all", f"{segment['segment_type']}_pool"):
            expected[f"reserved_bytes.{pool}.current"] += segment["total_size"]
        expected["allocated_bytes.all.current"] += segment["allocated_size"]
        for block in active:
            for pool in ("all", "small_pool" if block["size"] <= MIB else "large_pool"):
                expected[f"active.{pool}.current"] += 1
                expected[f"active_bytes.{pool}.current"] += block["size"]
                expected[f"requested_bytes.{pool}.current"] += block["requested_size"]
                expected[f"allocation.{pool}.current"] += block["state"] == "active_allocated"
    stats = cuda.memory_stats()
    assert {key: stats[key] for key in expected} == expected
    assert all(value >= 0 for key, value in stats.items() if key != "max_split_size")
    assert stats["inactive_split_bytes.all.current"] <= cuda.memory_reserved() - stats["active_bytes.all.current"]


def statistics():
    chance, blocks, seen, pool = random.Random(1), [], [], cuda.MemPool()
    for step in range(400):
        size = chance.choice([chance.randrange(1, 40 * KIB), chance.randrange(MIB), 2 * MIB * chance.randrange(5, 30)])
        if blocks and chance.random() < 0.45:
            del blocks[chance.randrange(len(blocks))]
        elif step % 7:
            blocks.append(empty(size))
        else:
            with cuda.use_mem_pool(pool):
                blocks.append(empty(size))
        if step % 20 == 0:
            check_against_snapshot()
        if step % 97 == 0:
            cuda.empty_cache()
        if step % 50 == 0:
            seen.append(exact_stats())
        if step == 150:
            cuda.reset_peak_memory_stats()
        if step == 250:
            cuda.reset_accumulated_memory_stats()
    return seen


def every_key_is_filled():
    blocks = [empty(size) for size in (100, 5000, 300 * KIB, MIB, MIB, 3 * MIB + 512, 5 * MIB, 30 * MIB) * 6]
    del blocks[5:]
    blocks += [empty(MIB + 512), empty(3 * MIB)]
    cuda.empty_cache()
    blocks += [empty(size) for size in (700 * KIB, 900 * KIB, MIB, 7 * MIB + 512) * 3]
    del blocks[-6:]
    cap(cuda.memory_reserved() + 20 * MIB)
    assert runs_out(lambda: empty(100 * MIB))
    blocks.clear(), cuda.empty_cache()
    summary = cuda.memory_summary()
    blocks += [empty(100), empty(5 * MIB + 512)]
    assert "CUDA OOMs: 1" in summary and " -1" not in summary
    return sorted(key for key, value in cuda.memory_stats().items() if value)


def peaks_with_threads():
    together, kept = threading.Barrier(8), []

    def work(number):
        for size in (KIB, 20 * MIB, 8 * KIB) * 50:
            block = empty(size)
            together.wait()
            del block
            together.wait()
        kept.append(empty(512 * (number + 1)))

    cuda.init()
    threads = [threading.Thread(target=work, args=(number,)) for number in range(8)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    return exact_stats()


def a_recorded_block_stays_active():
    warm_up()
    side, seen = cuda.Stream(), []
    cuda.memory._record_memory_history(stacks="python")
    block = empty(4000)
    address = block.data_ptr()
    with cuda.stream(side):
        cuda._sleep(SLOW)
    block.record_stream(side)
    del block
    for wait in (lambda: None, side.synchronize):
        wait()
        later = empty(4000)
        check_against_snapshot()
        seen.append([later.data_ptr() == address, exact_stats()])
        later = later.data_ptr() != address and later
    trace = cuda.memory._snapshot()["device_traces"][0]
    return seen, [event["action"] for event in trace if event.get("addr") == address and event["size"] == 4000]


def replay_backwards(snapshot):
    """Does what the viewer's page does, which needs each block in a segment after every event."""
    segments = [(each["address"], each["address"] + each["total_size"]) for each in snapshot["segments"]]
    blocks = {
        block["address"]: block["requested_size"]
        for segment in snapshot["segments"]
        for block in segment["blocks"]
        if block["state"] != "inactive"
    }
    for event in reversed(snapshot["device_traces"][0]):
        start, end, action = event.get("addr"), event.get("addr", 0) + event["size"], event["action"]
        if action == "alloc":
            del blocks[start]
        elif action == "free_completed":
            blocks[start] = event["size"]
        elif action in ("segment_alloc", "segment_map"):
            (around,) = (each for each in segments if each[0] <= start and end <= each[1])
            segments.remove(around)
            segments += [part for part in ((around[0], start), (end, around[1])) if part[0] < part[1]]
        elif action in ("segment_free", "segment_unmap"):
            assert not any(low < end and start < high for low, high in segments)
            touching = [each for each in segments if action == "segment_unmap" and (each[1] == start or each[0] == end)]
            segments = [each for each in segments if each not in touching]
            segments.append((min([start, *(low for low, _ in touching)]), max([end, *(high for _, high in touching)])))
        assert all(any(low <= at and at + size <= high for low, high in segments) for at, size in blocks.items())
    return len(segments), len(blocks)


def history():
    cuda.memory._record_memory_history(stacks="python")
    pool = cuda.MemPool()
    scattered()
    cuda.empty_cache()
    with cuda.use_mem_pool(pool):
        _private = empty(777)
    _kept = scattered(), empty(12345)
    check_against_snapshot()
    snapshot = cuda.memory._snapshot()
    cuda.memory._dump_snapshot("snapshot.pickle")
    for view in (_memory_viz.trace_plot, _memory_viz.segment_plot, _memory_viz.segsum, _memory_viz.trace):
        assert view(snapshot)

    def callers(entry):
        return [frame["name"] for frame in entry["frames"] if frame["filename"].endswith(("books.py", "common.py"))]

    events = [event for event in snapshot["device_traces"][0] if event["action"].startswith(("alloc", "free"))]
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"] if block["state"] != "inactive"]
    assert [event["time_us"] for event in events] == sorted(event["time_us"] for event in events)
    return {
        "events": [[event["action"], event["size"], callers(event)] for event in events],
        "blocks": sorted([block["requested_size"], callers(block)] for block in blocks),
        "at the start": replay_backwards(snapshot),
    }


def history_settings():
    seen = []
    for settings in ({"context": "alloc"}, {"context": "state"}, {"context": None}, {"max_entries": 4}):
        cuda.memory._record_memory_history(stacks="python", **settings)
        empty(100), empty(200), empty(300)
        trace = cuda.memory._snapshot()["device_traces"][0]
        seen.append([[e["action"], e["size"], bool(e.get("frames"))] for e in trace if not e["action"].startswith("s")])
        seen.append(torch._C._cuda_isHistoryEnabled())
        cuda.memory._record_memory_history(None)
    if hasattr(cuda.memory, "_set_memory_metadata"):
        cuda.memory._record_memory_history(stacks="python")
        cuda.memory._set_memory_metadata("label")
        with torch.profiler.record_function("region"):
            empty(100)
        seen.append([event["user_metadata"] for event in cuda.memory._snapshot()["device_traces"][0]])
    if "skip_actions" in inspect.signature(cuda.memory._record_memory_history_impl).parameters:
        cuda.memory._record_memory_history(clear_history=True, skip_actions=["free_requested"])
        empty(100)
        seen.append([event["action"] for event in cuda.memory._snapshot()["device_traces"][0]])
    if hasattr(cuda.memory, "_annotate_memory"):
        cuda.memory._annotate_memory(block := empty(100), "note")
        last = cuda.memory._snapshot()["device_traces"][0][-1]
        seen.append([last["action"], last["user_metadata"], last["addr"] == block.data_ptr()])
    return seen


def profiler():
    pool, _before = cuda.MemPool(), empty(MIB)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        first = empty(20 * MIB)
        with cuda.use_mem_pool(pool):
            second = empty(3000)
        del first, second
    profile.export_chrome_trace("trace.json")
    with open("trace.json") as file:
        events = [event["args"] for event in json.load(file)["traceEvents"] if event.get("name") == "[memory]"]
    assert all(event["Total Reserved"] >= event["Total Allocated"] for event in events) and len(events) == 4
    return [[event["Bytes"], event["Total Allocated"]] for event in events]


def running_out():
    seen, pool = [], cuda.MemPool()
    torch._C._cuda_attach_out_of_memory_observer(lambda device, size, most, _free: seen.append([device, size, most]))
    cuda.memory._record_memory_history(stacks="python")

    def fail(size):
        try:
            empty(size)
        except torch.OutOfMemoryError as error:
            seen.append(str(error).partition(" of which")[0])

    fail(1 << 40), fail(1 << 61)
    cap(200 * MIB)
    fail(300 * MIB)
    with cuda.use_mem_pool(pool):
        fail(400 * MIB)
    failures = [event["size"] for event in cuda.memory._snapshot()["device_traces"][0] if event["action"] == "oom"]
    return seen, failures, cuda.memory_stats()["num_ooms"], len(empty(MIB))


def cpp_functions():
    library, pool = probe(), cuda.MemPool()
    library.track()
    kept = [*scattered(), empty(100)]
    with cuda.use_mem_pool(pool):
        kept.append(empty(MIB))
    empty(30 * MIB), cuda.empty_cache()
    assert ctypes.c_int64.in_dll(library, "mapped_bytes").value == cuda.memory_reserved()
    answers = [library.base_holds(ctypes.c_void_p(block.data_ptr()), ctypes.c_size_t(len(block))) for block in kept[2:]]
    answers += [library.cache_info_fits(), library.raw_calls_pair(), library.is_registered()]
    assert all(answer & 0xFF for answer in answers), answers
    return (ctypes.c_int64 * 3).in_dll(library, "events")[:]


def sanitizer_hooks():
    from torch.cuda import _gpu_trace

    seen = []
    torch._C._activate_gpu_trace()
    _gpu_trace.register_callback_for_memory_allocation(seen.append)
    _gpu_trace.register_callback_for_memory_deallocation(seen.append)
    address = empty(100).data_ptr()
    return [each == address for each in seen]


def without_caching():
    cached, seen = empty(MIB), []
    for is_on in (False, True):
        cuda.memory.caching_allocator_enable(is_on)
        address, tensor = cuda.caching_allocator_alloc(MIB), empty(4 * KIB)
        seen.append(cuda.memory_allocated())
        cuda.caching_allocator_delete(address)
    del cached, tensor
    return seen, cuda.memory_allocated()


def copy_on_write():
    original = full(MIB, 1)
    clone = original._lazy_clone()
    clone += 1
    return original.sum().item(), clone.sum().item()


def every_public_function():
    """Those that take arguments have cases of their own."""
    _tensors, seen = (empty(MIB), torch.empty(MIB, dtype=torch.uint8, pin_memory=True)), {}
    warnings.simplefilter("ignore")
    for name in cuda.memory.__all__:
        function = getattr(cuda.memory, name)
        parameters = inspect.signature(function).parameters.values()
        if all(parameter.default is not parameter.empty for parameter in parameters):
            result = function()
            seen[name] = sorted(result) if isinstance(result, dict) else [type(result).__name__, bool(result)]
    gc.collect()
    return seen


def fraction_from_the_environment():
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:native,per_process_memory_fraction:0.01"
    hundredth = cuda.mem_get_info()[1] // 100
    seen = [round(cuda.get_per_process_memory_fraction(), 6), runs_out(lambda: empty(hundredth + 10 * MIB))]
    seen.append(runs_out(lambda: empty(hundredth - 10 * MIB)))
    cuda.set_per_process_memory_fraction(1.0)
    with cuda.use_mem_pool(_pool := cuda.MemPool()):
        seen.append(runs_out(lambda: empty(2 * hundredth)))
    return [*seen, runs_out(lambda: empty(2 * hundredth))]


def caps_are_exact():
    _small, total = empty(4 * KIB), cuda.mem_get_info()[1]
    cap(cuda.memory_reserved() + 120 * MIB)
    blocks = [empty(40 * MIB) for _ in range(3)]
    seen = [runs_out(lambda: empty(40 * MIB))]
    blocks.clear()
    seen.append(runs_out(lambda: empty(120 * MIB)))
    cuda.empty_cache(), cap(total // 8)
    return seen + [runs_out(lambda size=size: empty(size)) for size in (total // 8 - 20 * MIB, total // 8)]


def recorded_blocks_are_waited_for():
    warm_up(), cap(500 * MIB)
    side = cuda.Stream()
    for _ in range(10):
        block = empty(200 * MIB)
        with cuda.stream(side):
            cuda._sleep(SLOW // 20)
        block.record_stream(side)
    return cuda.memory_stats()["num_ooms"], cuda.memory_stats()["num_alloc_retries"] > 0


def threads_use_everything_at_once():
    def work(number):
        chance, blocks, pool = random.Random(number), [], cuda.MemPool()
        pools.append(pool)
        cuda.set_stream(streams[number])
        for step in range(600):
            size = chance.choice([100, 40 * KIB, 2 * MIB * chance.randrange(5, 20)])
            if step % 10:
                blocks.append(empty(size))
            else:
                with cuda.use_mem_pool(pool):
                    blocks.append(empty(size))
            if step % 4 == 1 and step % 10:
                blocks[-1].record_stream(chance.choice(streams))
            if len(blocks) > 6:
                del blocks[chance.randrange(7)]
            chance.choice([cuda.memory_stats, cuda.memory_snapshot, *[int] * 30])()

    cuda.init()
    pools, streams = [], [cuda.Stream() for _ in range(4)]
    cuda.memory._record_memory_history(stacks="python")
    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    cuda.empty_cache()
    check_against_snapshot()
    stats, snapshot = cuda.memory_stats(), cuda.memory._snapshot()
    assert all("frames" in segment for segment in snapshot["segments"])
    totals = [stats[f"{name}.all.{key}"] for name in ("active", "requested_bytes") for key in ("current", "freed")]
    return totals, replay_backwards(snapshot)
