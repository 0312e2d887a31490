import os
import subprocess
import sys
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests that need a GPU, PyTorch and CuPy")
    parser.addoption("--fake-cuda", type=Path, metavar="LIBRARY", help="run PyTorch on this fake driver")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.getoption("--gpu"):
        pytest.skip("needs a GPU; pass --gpu")


@pytest.fixture
def python(tmp_path):
    """Runs a script in a new process, in the test's folder."""

    def run(script, *launcher, **environment):
        (tmp_path / "script.py").write_text(script)
        command = [sys.executable, *launcher, "script.py"]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)

    return run
