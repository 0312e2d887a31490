"""Small programs that are right on PyTorch's and CuPy's own allocators. Prints, as JSON, whether each one holds.

Each runs in a process of its own, since a fault can leave the CUDA context unusable.
"""

import json
import multiprocessing
import sys

import cupy
import torch

WORDS = 16 << 20
SLOW = 600_000_000  # cycles
KERNELS = """
extern "C" __global__ void wait_for(volatile int *flag, int *was_set) {
  for (long long start = clock64(); !*flag && clock64() - start < 6000000000;) {}
  *was_set = *flag;
}
"""
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def full(value, words=WORDS):
    return torch.full((words,), value, dtype=torch.float32, device="cuda")


def warm_up():
    """Loading a kernel later would synchronise."""
    full(0, 1).copy_(full(0, 1) + 1), torch.cuda._sleep(1)
    cupy.full(1, 0, dtype=cupy.float32)
    torch.cuda.synchronize()


def read_slowly(tensor, seen, stream):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(SLOW)
        seen.copy_(tensor)


def is_intact(seen):
    torch.cuda.synchronize()
    return bool((seen == 1).all())


def freed_under_a_reader(make, overwrite):
    """A block is read on a side stream with no record_stream. Its own stream would be ordered after that only later."""
    seen, reader = full(0), torch.cuda.Stream()
    block = make()
    torch.cuda.synchronize()
    read_slowly(torch.as_tensor(block, device="cuda"), seen, reader)
    del block
    _later = [overwrite() for _ in range(4)]
    return is_intact(seen)


def on(stream, work):
    def run():
        with torch.cuda.stream(stream) if isinstance(stream, torch.cuda.Stream) else stream:
            return work()

    return run


def cupy_full(value):
    return cupy.full(WORDS, value, dtype=cupy.float32)


def cupy_stream():
    return cupy.cuda.Stream(non_blocking=True)


@case
def third_stream():
    return freed_under_a_reader(on(torch.cuda.Stream(), lambda: full(1)), on(torch.cuda.Stream(), lambda: full(7)))


@case
def empty_cache_under_a_reader():
    return freed_under_a_reader(lambda: full(1), torch.cuda.empty_cache)


@case
def cupy_third_stream():
    return freed_under_a_reader(on(cupy_stream(), lambda: cupy_full(1)), on(cupy_stream(), lambda: cupy_full(7)))


@case
def cupy_after_pytorch_on_the_default_stream():
    return freed_under_a_reader(lambda: full(1), lambda: cupy_full(7))


@case
def pytorch_after_cupy_on_the_default_stream():
    return freed_under_a_reader(lambda: cupy_full(1), lambda: full(7))


def output_of_a_dead_graph(overwrite):
    source, seen, graph = full(0), full(0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = source + 1
    graph.replay()
    torch.cuda.synchronize()
    read_slowly(output, seen, torch.cuda.current_stream())
    del output, graph
    _later = [on(torch.cuda.Stream(), overwrite)() for _ in range(4)]
    return is_intact(seen)


@case
def dead_graph_then_empty_cache():
    return output_of_a_dead_graph(torch.cuda.empty_cache)


@case
def dead_graph_then_side_stream():
    return output_of_a_dead_graph(lambda: full(7))


@case
def spinning_kernel():
    """A kernel waits for later work on another stream, as a posted receive does."""
    wait_for, receiver, sender = cupy.RawKernel(KERNELS, "wait_for"), torch.cuda.Stream(), torch.cuda.Stream()
    flag, was_set = (torch.ones(1, dtype=torch.int32, device="cuda") for _ in range(2))
    launch = on(cupy.cuda.Stream.from_external(receiver), lambda: wait_for((1,), (1,), arguments))
    arguments = flag.data_ptr(), was_set.data_ptr()
    launch()
    torch.cuda.synchronize()
    flag.fill_(0)
    buffer = on(receiver, lambda: full(0))()
    torch.cuda.synchronize()
    launch()
    del buffer
    with torch.cuda.stream(sender):
        _message = full(7)
        flag.fill_(1)
    return is_intact(was_set)


def cupy_capture_while_pytorch_grows(is_blocking):
    stream, side, source = cupy.cuda.Stream(non_blocking=not is_blocking), torch.cuda.Stream(), cupy_full(0)
    _loaded = source + 1 - 1
    torch.cuda.synchronize()
    with stream:
        stream.begin_capture()
        output = (source + 1) + 1
        for step in range(1, 9):
            on(side, lambda step=step: full(7, step * WORDS))()
            if not is_blocking:
                torch.empty(step * WORDS, device="cuda")
        output = output - 1
        graph = stream.end_capture()
    _later = [on(side, lambda: full(7))() for _ in range(4)]
    graph.launch(stream)
    return is_intact(output) and all(is_intact(tensor - 6) for tensor in _later)


@case
def cupy_capture_on_a_blocking_stream_while_pytorch_grows():
    return cupy_capture_while_pytorch_grows(True)


@case
def cupy_capture_on_a_non_blocking_stream_while_pytorch_grows():
    return cupy_capture_while_pytorch_grows(False)


def cap(mib):
    torch.cuda.set_per_process_memory_fraction((mib << 20) / torch.cuda.mem_get_info()[1])


@case
def streams_take_turns_under_a_cap():
    seen, reader = [full(0, 1024) for _ in range(4)], torch.cuda.Stream()
    cap(800)
    for copy in seen:
        own = torch.cuda.Stream()
        block = on(own, lambda: full(1, 8 * WORDS))()
        reader.wait_stream(own)
        read_slowly(block[-1024:], copy, reader)
        del block
    return all(map(is_intact, seen))


@case
def freed_in_a_capture_then_short_of_memory():
    side, graph, source = torch.cuda.Stream(), torch.cuda.CUDAGraph(), full(0)
    cap(1400)
    blocks = [full(0, 8 * WORDS), on(side, lambda: full(0, 8 * WORDS))()]
    blocks[0].record_stream(side)
    with torch.cuda.graph(graph, stream=side):
        output = source + 1
        del blocks
    _later = full(7, 16 * WORDS)
    graph.replay()
    return is_intact(output)


@case
def green_context():
    """Its default stream is not the primary context's, and it is destroyed before the memory is."""
    green, seen = torch.cuda.green_contexts.GreenContext.create(16, 0), full(0)
    green.set_context()
    block = full(1)
    read_slowly(block, seen, torch.cuda.current_stream())
    del block
    green.pop_context()
    _later = [on(torch.cuda.Stream(), lambda: full(7))() for _ in range(4)]
    holds = is_intact(seen)
    del green, _later
    torch.cuda.empty_cache()
    return holds and is_intact(full(1))


def run(name):
    warm_up()
    sys.exit(not CASES[name]())


if __name__ == "__main__":
    results = {}
    for name in sys.argv[1:] or CASES:
        child = multiprocessing.get_context("fork").Process(target=run, args=(name,))
        child.start()
        child.join()
        results[name] = child.exitcode == 0
    print(json.dumps(results))
