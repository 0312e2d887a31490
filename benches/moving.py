"""Sleep, growth and overflow under PyTorch, on a GPU that nothing else is using.

Each case has a process of its own. They start together, and take turns. torch_memory_saver is optional.
"""

import importlib.util
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

MIB, GIB = 1 << 20, 1 << 30
SIZE = 8 * GIB
# A second process, which says whether the driver gives it 6 GiB.
TAKER = f"""from ctypes import *
cuda, handle = CDLL("libcuda.so.1"), c_void_p()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(byref(handle), 0), cuda.cuCtxSetCurrent(handle)
print(cuda.cuMemAlloc_v2(byref(c_void_p()), c_size_t({6 * GIB})) == 0)"""


def ms(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1000


def spread(times: list[float]) -> str:
    return f"{statistics.median(times):.1f} ms ({min(times):.1f} to {max(times):.1f})"


def empty(size: int) -> Any:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def ballast(room: int) -> Any:
    """Fills the device, but for `room` with what the process has already."""
    torch.cuda.empty_cache()
    return empty((torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - room) // (2 * MIB) * (2 * MIB))


def naps(label: str, place: AbstractContextManager[Any], sleep: Callable[[], None], wake: Callable[[], None]) -> Any:
    """Times five sleeps of 128 tensors, after the first."""
    with place:
        tensors = [empty(SIZE // 128).fill_(index + 1) for index in range(128)]
    first, *warm = [(ms(sleep), ms(wake)) for _ in range(6)]
    is_kept = all(bool((tensor == index + 1).all()) for index, tensor in enumerate(tensors))
    sleeps, wakes = (spread(list(times)) for times in zip(*warm, strict=True))
    print(f"{label}: first {first[0]:.0f} and {first[1]:.0f} ms; sleep {sleeps}, wake {wakes}; kept {is_kept}")
    return tensors


def sleep_on_umpool() -> None:
    import umpool.torch

    pinned, source = torch.empty(GIB, dtype=torch.uint8, pin_memory=True), empty(GIB)

    def copies(to: Any, values: Any) -> str:
        return spread([ms(lambda: [to.copy_(values, non_blocking=True) for _ in range(8)]) for _ in range(3)])

    print(f"pinned, 8 copies of 1 GiB: out {copies(pinned, source)}, in {copies(source, pinned)}")
    weights, cache = umpool.torch.region("weights"), umpool.torch.region("cache")
    naps("umpool, discarding", cache, lambda: cache.sleep(keep_contents=False), cache.wake)
    cache.sleep(keep_contents=False)
    tensors = naps("umpool, saving", weights, weights.sleep, weights.wake)
    filler = empty(torch.cuda.mem_get_info()[0] - GIB)
    for step in weights.wake, weights.sleep:
        step()
        taken = subprocess.run([sys.executable, "-c", TAKER], capture_output=True, text=True).stdout.strip()
        print(f"after a {step.__name__}, a second process gets 6 GiB: {taken}")
    del filler
    weights.wake()
    print(f"kept {all(bool((tensor == index + 1).all()) for index, tensor in enumerate(tensors))}")


def sleep_on_the_saver() -> None:
    saver = importlib.import_module("torch_memory_saver").torch_memory_saver
    saver.retain_cpu_backup = True

    def run(tag: str, saves: bool) -> None:
        place = saver.region(tag=tag, enable_cpu_backup=saves)
        naps(f"torch_memory_saver, {tag}", place, lambda: saver.pause(tag), lambda: saver.resume(tag))

    run("discarding", False)
    run("saving", True)


def growth() -> None:
    import umpool

    pool = umpool.device_pool()
    pool.set_limit(76 * GIB)
    blocks = [pool.alloc(50 * GIB), pool.alloc(4 * MIB)]
    took = ms(lambda: blocks.append(pool.realloc(blocks.pop(0), 70 * GIB)))
    print(f"50 to 70 GiB, with a neighbour: {took:.0f} ms, holding {pool.stats()['peak_held_bytes'] / GIB:.2f} GiB")
    cache = pool.alloc_reserved(0, 64 * GIB)

    def append() -> None:
        for step in range(1, 1001):
            pool.resize_reserved(cache, step * 2 * MIB)

    print(f"an append of 2 MiB to a reserved block: {ms(append):.0f} us")


def outsized_batch() -> None:
    """Trains in 8 GiB. The usual batch needs 80% of that, and the sixth needs 110%."""
    started: list[int] = []

    def train(batches: list[int]) -> tuple[list[float], list[float]]:
        torch.manual_seed(0)
        layers = [part for _ in range(8) for part in (torch.nn.Linear(4096, 4096, device="cuda"), torch.nn.GELU())]
        model, losses = torch.nn.Sequential(*layers).bfloat16(), []
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

        def step(rows: int) -> None:
            started.append(rows)
            optimizer.zero_grad()
            loss = (model(torch.randn(rows, 4096, device="cuda", dtype=torch.bfloat16)) - 1).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())

        times = [ms(lambda rows=rows: step(rows)) for rows in batches]  # type: ignore[misc]
        return [*losses, sum(float(weights.detach().double().abs().sum()) for weights in model.parameters())], times

    def peak(rows: int) -> int:
        torch.cuda.reset_peak_memory_stats()
        train([rows])
        return int(torch.cuda.memory_stats()["requested_bytes.all.peak"])

    low, high = [peak(rows) for rows in (16384, 16384, 32768)][1:]
    usual, outsized = (int(16384 * (1 + (share * SIZE - low) / (high - low))) // 256 * 256 for share in (0.8, 1.1))
    batches, filler = [usual] * 5 + [outsized] + [usual] * 5, ballast(SIZE)
    started.clear()
    try:
        result, times = train(batches)
    except torch.OutOfMemoryError:
        return print(f"out of memory in step {len(started)}")
    del filler
    expected, roomy = train(batches)
    print(f"same results {result == expected}; before {spread(times[1:5])}, after {spread(times[6:])};", end=" ")
    print(f"outsized {times[5]:.0f} ms, and {roomy[5]:.0f} with room")


def main() -> None:
    with TemporaryDirectory() as folder:
        config = Path(folder, "overflow.toml")
        config.write_text("providers.gpu.kind = 'cuda'\npools.main.overflow = '16GiB'")
        run = ["-m", "umpool", "run"]
        cases: list[tuple[str, str, list[str], dict[str, str]]] = [
            ("umpool", "sleep_on_umpool", run, {}),
            ("overflow", "outsized_batch", [*run, "--config", str(config)], {}),
            ("native", "outsized_batch", [], {}),
            ("expandable", "outsized_batch", [], {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
            ("umpool", "growth", run, {}),
        ]
        if importlib.util.find_spec("torch_memory_saver"):
            with importlib.import_module("torch_memory_saver").configure_subprocess():
                cases.append(("peer", "sleep_on_the_saver", [], {"LD_PRELOAD": os.environ["LD_PRELOAD"]}))
        processes = [
            subprocess.Popen([sys.executable, *launcher, __file__, case], stdin=subprocess.PIPE, env=os.environ | more)
            for _, case, launcher, more in cases
        ]
        for (label, case, *_), process in zip(cases, processes, strict=True):
            print(f"-- {case}: {label}", flush=True)
            process.communicate(b"\n")
    sys.exit(any(process.returncode for process in processes))


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    input()
    globals()[sys.argv[1]]()
