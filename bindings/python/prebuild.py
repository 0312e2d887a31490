"""Compiles the subclass of PyTorch's allocator for versions of PyTorch that need not be installed, with warnings as
errors, and puts the results in the package `umpool`. It fails if PyTorch has a virtual function that we lack.

Each version's wheel is downloaded for its headers and libraries, and is 0.5 to 1 GiB large.
"""

import argparse
import os
import re
import runpy
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PARTS = re.compile(r"torch/(include/.*|version\.py|lib/lib(c10|c10_cuda|torch_cpu)\.so)")
# The packages with the CUDA runtime's headers, by CUDA's major version.
HEADERS = {
    "12": ["nvidia-cuda-runtime-cu12", "nvidia-cuda-nvcc-cu12", "nvidia-cuda-cccl-cu12"],
    "13": ["nvidia-cuda-runtime", "nvidia-cuda-crt", "nvidia-cuda-cccl"],
}


def pip(*arguments: str) -> str:
    return subprocess.check_output([sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments], text=True)


def resolve(names: list[str]) -> list[str]:
    from umpool._subclass import OLDEST

    offered = re.findall(
        r"\d+\.\d+\.\d+", pip("index", "versions", "torch").split("Available versions:")[1].split("\n")[0]
    )
    supported = [version for version in reversed(offered) if tuple(map(int, version.split(".")[:2])) >= OLDEST]
    groups = {"all": supported, "oldest": supported[:1], "newest": supported[-1:]}
    return [version for name in names for version in groups.get(name, [name])]


def prebuild(version: str) -> None:
    from umpool._subclass import PREBUILT, PyTorch

    with tempfile.TemporaryDirectory() as folder:
        pip("download", "-q", "--no-deps", "--no-cache-dir", "-d", folder, f"torch=={version}")
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if PARTS.fullmatch(name)])
        facts = runpy.run_path(f"{folder}/torch/version.py")
        headers = [f"{name}=={facts['cuda']}.*" for name in HEADERS[facts["cuda"].split(".")[0]]]
        pip("install", "-q", "--no-deps", "--target", folder, *headers)
        torch = PyTorch(Path(folder, "torch"), facts["__version__"], facts["git_version"])
        if unknown := torch.unknown_functions():
            sys.exit(f"PyTorch {version} has virtual functions that umpool lacks: {', '.join(unknown)}")
        torch.compile(PREBUILT, ("-Wall", "-Wextra", "-Werror", "-s"))
    print("compiled for PyTorch", version, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--package", metavar="FOLDER", help="where `umpool` is, unless it is installed")
    parser.add_argument("versions", nargs="+", metavar="VERSION", help="such as 2.11.0, or all, oldest or newest")
    options = parser.parse_args()
    # This script's own folder has the package's source, without its library.
    sys.path[:1] = filter(None, [options.package])
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as threads:
        list(threads.map(prebuild, resolve(options.versions)))


main()
