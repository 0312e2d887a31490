"""Times allocation plus free from C++, on PyTorch's native allocator and on umpool, and prints a Markdown table."""

import ctypes
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

ROUNDS = 7
# Threads, whether each has a stream of its own, its live blocks, and the least and the largest size.
WORKLOADS = {
    "One block of 4 KiB": (1, False, 1, 4096, 4096),
    "One block of 8 MiB": (1, False, 1, 8 << 20, 8 << 20),
    "256 blocks of 256 B to 4 MiB": (1, False, 256, 256, 4 << 20),
    **{f"The same, {count} threads on their own streams": (count, True, 256, 256, 4 << 20) for count in (1, 4, 16)},
    "The same, 4 threads on one stream": (4, False, 256, 256, 4 << 20),
    "One block of 4 KiB, 16 threads on their own streams": (16, True, 1, 4096, 4096),
}


def measure(library: str) -> list[list[float]]:
    torch.cuda.init()
    time_pairs, times = ctypes.CDLL(library).time_pairs, (ctypes.c_double * ROUNDS)()
    time_pairs.restype = None
    time_pairs.argtypes = ctypes.c_int, ctypes.c_bool, ctypes.c_int, ctypes.c_double, ctypes.c_double, ctypes.c_int
    results = []
    for work in WORKLOADS.values():
        time_pairs(*work, ROUNDS, times)
        results.append(list(times))
    return results


def main() -> None:
    home = Path(torch.__file__).parent
    includes = [home / "include", *home.parent.glob("nvidia/*/include"), Path("/usr/local/cuda/include")]
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-O2", "-std=c++20", "-shared", "-fPIC", "-w", str(Path(__file__).with_suffix(".cpp"))]
        command += [*(f"-I{path}" for path in includes), f"-L{home / 'lib'}", "-lc10", "-lc10_cuda"]
        subprocess.run([*command, "-o", library := f"{folder}/calls.so"], check=True)
        ours, native = (
            json.loads(subprocess.check_output([sys.executable, *launcher, __file__, library]))
            for launcher in (["-m", "umpool", "run"], [])
        )
    print("| ns a pair, over all threads | umpool | native | Ratio |\n|---|--:|--:|--:|")
    for name, *sides in zip(WORKLOADS, ours, native, strict=True):
        cells = [f"{statistics.median(times):,.0f} ({min(times):,.0f} to {max(times):,.0f})" for times in sides]
        print(f"| {name} | {' | '.join(cells)} | {statistics.median(sides[0]) / statistics.median(sides[1]):.3f} |")


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1]))) if len(sys.argv) > 1 else main()
