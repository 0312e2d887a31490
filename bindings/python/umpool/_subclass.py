"""Finds or compiles the C++ subclass of PyTorch's allocator. Each build of PyTorch needs its own."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

from ._library import HERE, PATH, Error

OLDEST = (2, 8)
PREBUILT = HERE / "_prebuilt"
_SOURCES = HERE / "_torch"
# Each base class that we derive from: its header and name, and our file that must have all its virtual functions.
_BASES = [
    ("c10/cuda/CUDACachingAllocator.h", "CUDAAllocator", "forwarder.h"),
    ("ATen/core/CachingHostAllocator.h", "HostAllocator", "pinned.h"),
]


@dataclass(frozen=True)
class PyTorch:
    """One build of it, by its package's folder."""

    home: Path
    version: str
    commit: str
    has_cxx11_abi: bool = True

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, self.version.split(".")[:2]))

    @property
    def file_name(self) -> str:
        """The builds of one commit for different versions of CUDA share a subclass."""
        sources = b"".join(path.read_bytes() for path in [HERE / "umpool.h", *sorted(_SOURCES.iterdir())])
        key = hashlib.sha256(sources + f"{self.commit} {self.has_cxx11_abi}".encode())
        return f"torch-{self.version.partition('+')[0]}-{key.hexdigest()[:16]}.so"

    def unknown_functions(self) -> list[str]:
        """Virtual functions that are newer than our code, and so keep PyTorch's defaults."""
        unknown = []
        for header, base, ours in _BASES:
            text, known = (self.home / "include" / header).read_text("utf-8"), (_SOURCES / ours).read_text("utf-8")
            body = "".join(re.findall(rf" {base} : public .*?\n}};", re.sub("//.*", "", text), re.DOTALL))
            unknown += [name for name in re.findall(r"virtual [^(;]*?(\w+)\(", body) if f"{name}(" not in known]
        return unknown

    def _cuda_headers(self) -> list[Path]:
        """Those that pip installed with PyTorch come first. They lack a few files, which a toolkit or Triton has."""
        packages, nvcc = self.home.parent, shutil.which("nvcc")
        toolkits = [os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1], "/usr/local/cuda"]
        homes = [*sorted(packages.glob("nvidia/*")), *filter(None, toolkits), packages / "triton/backends/nvidia"]
        return [path for home in homes if (path := Path(home, "include")).is_dir()]

    def compile(self, folder: Path, flags: tuple[str, ...] = ("-w",)) -> None:
        command = [*shlex.split(os.environ.get("CXX", "c++")), "-O2", "-std=c++20", "-shared", "-fPIC", *flags]
        command += ["-DNDEBUG", "-fvisibility=hidden", str(_SOURCES / "install.cpp"), f"-I{HERE}"]
        command += [f"-isystem{path}" for path in (self.home / "include", *self._cuda_headers())]
        command += ["-DPYTORCH={}{:02}".format(*self.release), f"-D_GLIBCXX_USE_CXX11_ABI={self.has_cxx11_abi:d}"]
        command += [str(PATH), f"-L{self.home / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu", "-ldl"]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # Several processes may start together, so the file appears whole or not at all.
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                subprocess.run([*command, "-o", f"{scratch}/new.so"], check=True, capture_output=True, text=True)
                os.replace(f"{scratch}/new.so", folder / self.file_name)
        except (OSError, subprocess.CalledProcessError) as error:
            raise Error(
                f"umpool's allocator could not be compiled for PyTorch {self.version}, and this package brings none for"
                " it (UMPOOL_PREBUILD). It needs a C++20 compiler (CXX), CUDA's headers (CUDA_HOME) and a writable"
                f" {folder} (XDG_CACHE_HOME).\n{str(getattr(error, 'stderr', error))[:2000]}"
            ) from error

    def subclass(self) -> Path:
        """The package's own if it has one, and otherwise the cache's, which is compiled if need be."""
        if self.release < OLDEST:
            raise Error("umpool needs PyTorch {}.{} or later, and this is {}".format(*OLDEST, self.version))
        cache, name = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "umpool"), self.file_name
        if (PREBUILT / name).exists():
            return PREBUILT / name
        if not (cache / name).exists():
            self.compile(cache)
            if unknown := self.unknown_functions():
                warnings.warn(
                    f"umpool is older than PyTorch {self.version}, and lacks {', '.join(unknown)}", stacklevel=1
                )
        return cache / name
