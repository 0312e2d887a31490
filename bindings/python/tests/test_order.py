"""Unchanged programs give the same results on umpool as on PyTorch's and CuPy's own allocators."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu
SOONER = ["owner_stream_reuse = 'when_done'", "owner_stream_reuse = 'wait'"]


def run(launcher, program, *arguments):
    command = [sys.executable, *launcher, Path(__file__).with_name("programs") / program, *arguments]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1])


on_native = functools.cache(functools.partial(run, []))


@pytest.fixture
def on_umpool(tmp_path):
    def run_with(settings, *command):
        (tmp_path / "pools.toml").write_text(f"providers.gpu.kind = 'cuda'\n[pools.main]\n{settings}")
        return run(["-m", "umpool", "run", "--config", tmp_path / "pools.toml"], *command)

    return run_with


@pytest.mark.parametrize("settings", ["", "kind = 'jemalloc'"])
def test_order_cases(on_umpool, settings):
    assert all(on_native("order_cases.py").values())
    assert on_umpool(settings, "order_cases.py") == on_native("order_cases.py")


@pytest.mark.parametrize("settings", ["", *SOONER])
def test_fsdp_trains_the_same_weights(on_umpool, settings):
    assert len(set(on_native("fsdp_job.py").values()) - {None}) == 16
    assert on_umpool(settings, "fsdp_job.py") == on_native("fsdp_job.py")


@pytest.mark.parametrize("settings", ["", "limit = '400MiB'", "kind = 'disjoint'", *SOONER])
def test_random_programs_read_the_same_values(on_umpool, settings):
    assert all(on_native("random_programs.py", "1000"))
    assert on_umpool(settings, "random_programs.py", "1000") == on_native("random_programs.py", "1000")
