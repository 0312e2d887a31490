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


@pytest.fixture(scope="session")
def fake_driver(pytestconfig, tmp_path_factory):
    """The environment that puts PyTorch on the fake driver."""
    driver, folder = pytestconfig.getoption("--fake-cuda"), tmp_path_factory.mktemp("fake")
    if not driver:
        pytest.skip("needs PyTorch for CUDA, and the fake driver; pass --fake-cuda")
    (folder / "libcuda.so.1").symlink_to(driver.resolve())
    source = Path(__file__).with_name("programs") / "fake_runtime.c"
    command = ["cc", "-shared", "-fPIC", source, "-L.", "-l:libcuda.so.1", "-o", "runtime.so"]
    subprocess.run(command, cwd=folder, check=True)
    quiet = "ignore:Found GPU,ignore:Fake with"
    return {"LD_LIBRARY_PATH": str(folder), "LD_PRELOAD": str(folder / "runtime.so"), "PYTHONWARNINGS": quiet}


@pytest.fixture
def driver(request):
    """The environment for a program that runs no kernel: on the GPU, or else on the fake driver."""
    return {} if request.config.getoption("--gpu") else request.getfixturevalue("fake_driver")


@pytest.fixture
def python(tmp_path):
    """Runs a script in a new process, in the test's folder."""

    def run(script, *launcher, **environment):
        (tmp_path / "script.py").write_text(script)
        command = [sys.executable, *launcher, "script.py"]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)

    return run
