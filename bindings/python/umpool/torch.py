"""PyTorch on umpool."""

import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from ._library import HERE, PATH, Error
from ._pools import configure_devices

__all__ = ["install"]
_SOURCE = HERE / "torch_allocator.cpp"


def _cuda_headers(packages: Path) -> list[Path]:
    """Those that pip installed with PyTorch come first. They lack a few files, which a toolkit or Triton has."""
    nvcc = shutil.which("nvcc")
    toolkits = [os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1], "/usr/local/cuda"]
    homes = [*sorted(packages.glob("nvidia/*")), *filter(None, toolkits), packages / "triton/backends/nvidia"]
    return [path for home in homes if (path := Path(home, "include")).is_dir()]


def _compiled(torch: Any) -> Path:
    """The allocator's subclass, compiled for this PyTorch unless the cache has it."""
    key = hashlib.sha256(_SOURCE.read_bytes() + f"{torch.__version__} {torch.version.git_version}".encode())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "umpool")
    library, home = cache / f"torch-{key.hexdigest()[:24]}.so", Path(torch.__file__).parent
    if library.exists():
        return library
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-O2", "-std=c++20", "-shared", "-fPIC", "-w", str(_SOURCE)]
    command += [f"-I{path}" for path in (HERE, home / "include", *_cuda_headers(home.parent))]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    command += [str(PATH), f"-L{home / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cuda"]
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # Several processes may start together, so the file appears whole or not at all.
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            subprocess.run([*command, "-o", f"{scratch}/new.so"], check=True, capture_output=True, text=True)
            os.replace(f"{scratch}/new.so", library)
    except (OSError, subprocess.CalledProcessError) as error:
        raise Error(
            f"umpool's allocator could not be compiled for PyTorch {torch.__version__}. It needs a C++20 compiler"
            f" (CXX), CUDA's headers (CUDA_HOME) and a writable {cache} (XDG_CACHE_HOME).\n"
            + str(getattr(error, "stderr", error))[:2000]
        ) from error
    return library


@functools.cache
def _replace_allocator() -> None:
    import torch

    if torch.version.cuda is None:
        raise Error("this PyTorch is built without CUDA")
    if torch.cuda.is_initialized():
        raise Error("it is too late to install umpool: PyTorch has started CUDA. Call install() before any CUDA work")
    replace = ctypes.CDLL(str(_compiled(torch))).umpool_torch_install
    replace.restype = ctypes.c_char_p
    if failure := replace():
        raise Error(failure.decode())


def install(config: str | os.PathLike[str] | None = None, pool: str | None = None) -> None:
    """Makes PyTorch allocate CUDA memory from `umpool.device_pool`. Call it before any CUDA work.

    The arguments, if given, go to `umpool.configure_devices`.
    """
    if config is not None or pool is not None:
        configure_devices(config, pool)
    _replace_allocator()
