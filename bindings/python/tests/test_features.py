"""Each feature of PyTorch's and CuPy's allocators gives the same results on umpool as on their own.

`programs/features/` has the cases. Those that run no kernel work on the fake driver too, for any version of PyTorch.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

FEATURES = Path(__file__).with_name("programs") / "features"
RUN = ["-m", "umpool", "run"]
WITHOUT_KERNELS = """
books.statistics books.every_key_is_filled books.peaks_with_threads books.history books.history_settings books.profiler
books.running_out books.caps_are_exact books.cpp_functions books.sanitizer_hooks books.without_caching
books.threads_use_everything_at_once private.mem_pools private.custom_allocator private.one_limit_covers_both
pinned.statistics
"""
ON_A_GPU = """
jobs.static_cache_generate jobs.reduce_overhead_training jobs.trainer jobs.generate_batch jobs.lightning jobs.fsdp2
private.graph_trees private.a_dead_graphs_memory_serves_others private.record_stream_in_a_mem_pool
private.record_stream_in_a_graph private.graphs_in_ascending_size private.graphs_in_descending_size
private.statistics_of_a_capture private.checkpoints private.symmetric_memory private.nccl_registration_hook
private.graphed_callables private.running_out_in_a_capture
books.a_recorded_block_stays_active books.recorded_blocks_are_waited_for books.copy_on_write
books.every_public_function books.fraction_from_the_environment
sharing.queues sharing.sent_tensors_come_back sharing.dropped_under_a_reader sharing.a_consumer_dies
sharing.data_loader sharing.many_small_tensors
pinned.non_blocking_copies pinned.copies_in_graphs pinned.data_loader
arrays.default_pool arrays.limits arrays.the_limit_is_not_pytorchs arrays.garbage_is_collected arrays.hooks
arrays.pinned_memory
"""


@pytest.fixture
def see(tmp_path):
    def run(launcher, case, environment=None):
        command = [sys.executable, *launcher, FEATURES / "__main__.py", case]
        result = subprocess.run(command, cwd=tmp_path, env=os.environ | (environment or {}), stdout=subprocess.PIPE)
        assert result.returncode == 0
        return json.loads(result.stdout.splitlines()[-1])

    return run


def compare(see, case, environment=None):
    native, ours = see([], case, environment), see(RUN, case, environment)
    if isinstance(native, dict) and "held" in native:
        print(f"{case} holds {ours['held'] >> 20} MiB, against {native['held'] >> 20}")
        assert ours.pop("held") <= native.pop("held")
    assert ours == native


@pytest.mark.gpu
@pytest.mark.parametrize("case", ON_A_GPU.split())
def test_on_a_gpu(see, case):
    compare(see, case)


@pytest.mark.parametrize("case", WITHOUT_KERNELS.split())
def test_without_kernels(see, driver, case):
    compare(see, case, driver)


@pytest.mark.parametrize("settings", ["pages = false", "kind = 'jemalloc'", "kind = 'disjoint'", "trace = 'trace.csv'"])
def test_history_on_other_pools(see, driver, tmp_path, settings):
    (tmp_path / "pools.toml").write_text(f"providers.gpu.kind = 'cuda'\n[pools.main]\n{settings}")
    native, ours = see([], "books.history", driver), see([*RUN, "--config", "pools.toml"], "books.history", driver)
    assert ours == native


def test_report_opens_a_snapshot(see, driver, tmp_path):
    see(RUN, "books.history", driver)
    subprocess.run(["umpool", "report", "snapshot.pickle", "--output", "report.html"], cwd=tmp_path, check=True)
    assert " in scattered" in (tmp_path / "report.html").read_text()


def test_pinned_memory_is_not_rounded_up(see, driver):
    assert see(RUN, "pinned.statistics", driver)["held"] <= 1200 << 20
