"""PyTorch with several devices, on the fake driver."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")


@pytest.mark.parametrize(
    ("devices", "peer_group", "peers"),
    [
        (3, 1, {}),
        (3, 3, {"0": [1, 2], "1": [0, 2], "2": [0, 1]}),
        (16, 16, {"0": [1], "1": [15], "15": [0]}),
    ],
)
def test_copies_work_with_and_without_peer_access(fake_driver, devices, peer_group, peers):
    machine = {"FAKE_CUDA_DEVICES": str(devices), "FAKE_CUDA_PEERS": str(peer_group)}
    command = [sys.executable, "-m", "umpool", "run", PROGRAMS / "copies.py"]
    result = subprocess.run(command, env=os.environ | fake_driver | machine, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {"peers": peers, "violations": "", "held": 0}
