import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import torch

KIB, MIB = 1 << 10, 1 << 20
SLOW = 400_000_000  # cycles


def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def full(size, value):
    return torch.full((size,), value, dtype=torch.uint8, device="cuda")


def warm_up():
    """Loading a kernel later would synchronise."""
    full(1, 0).copy_(full(1, 0) + 1), torch.cuda._sleep(1)
    torch.cuda.synchronize()


def cap(size):
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])


def runs_out(work):
    try:
        work()
    except torch.OutOfMemoryError:
        return True
    return False


def scattered(make=empty):
    """Two live blocks, and a third that is as large as both holes between them. umpool stitches it."""
    blocks = [make(64 * MIB) for _ in range(4)]
    del blocks[::2]
    return make(128 * MIB), blocks


def start_nccl():
    torch.distributed.init_process_group(
        "nccl", init_method=f"file://{tempfile.mkdtemp()}/store", rank=0, world_size=1, device_id=torch.device("cuda:0")
    )


@functools.cache
def probe_path():
    home, library = Path(torch.__file__).parent, f"{tempfile.mkdtemp()}/probe.so"
    includes = [home / "include", *home.parent.glob("nvidia/*/include"), Path("/usr/local/cuda/include")]
    includes.append(home.parent / "triton/backends/nvidia/include")
    command = [
        os.environ.get("CXX", "c++"),
        "-std=c++20",
        "-shared",
        "-fPIC",
        "-w",
        Path(__file__).with_name("probe.cpp"),
    ]
    command += [*(f"-I{path}" for path in includes), f"-L{home / 'lib'}", "-lc10", "-lc10_cuda", "-o", library]
    subprocess.run(command, check=True)
    return library


def probe():
    torch.cuda.init()
    return ctypes.CDLL(probe_path())
