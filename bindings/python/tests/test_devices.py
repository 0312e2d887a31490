"""PyTorch with several devices, on the fake driver."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")


@pytest.fixture(scope="module")
def libraries(pytestconfig, tmp_path_factory):
    driver, folder = pytestconfig.getoption("--fake-cuda"), tmp_path_factory.mktemp("fake")
    if not driver:
        pytest.skip("needs PyTorch for CUDA, and the fake driver; pass --fake-cuda")
    (folder / "libcuda.so.1").symlink_to(driver.resolve())
    command = ["cc", "-shared", "-fPIC", PROGRAMS / "fake_runtime.c", "-L.", "-l:libcuda.so.1", "-o", "runtime.so"]
    subprocess.run(command, cwd=folder, check=True)
    return {"LD_LIBRARY_PATH": str(folder), "LD_PRELOAD": str(folder / "runtime.so")}


@pytest.mark.parametrize(
    ("devices", "peer_group", "peers"),
    [
        (3, 1, {}),
        (3, 3, {"0": [1, 2], "1": [0, 2], "2": [0, 1]}),
        (16, 16, {"0": [1], "1": [15], "15": [0]}),
    ],
)
def test_copies_work_with_and_without_peer_access(libraries, devices, peer_group, peers):
    machine = {"FAKE_CUDA_DEVICES": str(devices), "FAKE_CUDA_PEERS": str(peer_group)}
    command = [sys.executable, "-m", "umpool", "run", PROGRAMS / "copies.py"]
    result = subprocess.run(command, env=os.environ | libraries | machine, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {"peers": peers, "violations": "", "held": 0}
