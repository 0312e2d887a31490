"""Python's call sites, `--explain`, and the commands that the package brings."""

import re
import signal
import subprocess
import sys

import pytest

EXPLAIN = ["-m", "umpool", "run", "--explain"]


def line_of(script, mark):
    return f"script.py:{next(number for number, line in enumerate(script.splitlines(), 1) if mark in line)} in "


@pytest.fixture
def on_sim(tmp_path):
    (tmp_path / "pools.toml").write_text("providers.gpu = { kind = 'sim', size = '1GiB' }\n[pools.main]")
    return [*EXPLAIN, "--config", "pools.toml"]


def test_a_leak_is_named_and_the_report_needs_only_the_package(python, on_sim, tmp_path):
    script = """
import umpool
pool, kept = umpool.device_pool(), []
weights = umpool.region_pool("weights").alloc(200 << 20)
while True:
    with umpool.label("<step>"):
        kept.append(pool.alloc(40 << 20))  # the leak
"""
    result = python(script, *on_sim)
    traceback, _, verdict = result.stderr.partition("umpool: out of memory in process")
    assert result.returncode == 1 and "OutOfMemoryError" in traceback
    assert "40.00 MiB failed with 1000.00 MiB live" in verdict and "Verdict: too much live" in verdict
    assert re.search(rf"What \S*{line_of(script, 'the leak')}<module> allocates grows", verdict)
    assert re.search(rf"200.00 MiB +20% +\S*{line_of(script, 'weights')}", verdict)
    assert re.search("800.00 MiB +80% +<step>", verdict)
    [page], [trace] = tmp_path.glob("umpool-oom-*.html"), tmp_path.glob("umpool-oom-*.csv")
    assert str(page) in verdict and "&lt;step&gt;" in page.read_text()
    command = [sys.executable, "-m", "umpool", "report", trace, "--pprof", "heap.pb.gz"]
    again = subprocess.run(
        command, cwd=tmp_path, env={"PATH": "", "PYTHONPATH": ":".join(sys.path)}, capture_output=True
    )
    assert b"as a leak does" in again.stdout and (tmp_path / "heap.pb.gz").stat().st_size > 0


def test_children_and_crashes_are_covered(python, on_sim):
    script = """
import multiprocessing, os, umpool
def rank():
    try:
        umpool.device_pool().alloc(2 << 30)
    finally:
        os.kill(os.getpid(), 9)
if __name__ == "__main__":
    children = [multiprocessing.get_context("spawn").Process(target=rank) for _ in range(2)]
    [child.start() for child in children], [child.join() for child in children]
"""
    result = python(script, *on_sim)
    assert (result.returncode, result.stderr.count("A request for 2.00 GiB failed")) == (0, 2)
    assert line_of(script, "2 << 30") + "rank" in result.stderr


def test_a_program_that_has_room_notices_nothing(python, on_sim, tmp_path):
    script = """
import sys, threading, time, umpool
def churn():
    while True:
        umpool.device_pool().free(umpool.device_pool().alloc(1 << 20))
threading.Thread(target=churn, daemon=True).start()
time.sleep(0.2), print("done"), sys.exit(7)
"""
    result = python(script, *on_sim)
    assert (result.returncode, result.stdout, result.stderr, list(tmp_path.glob("umpool-*"))) == (7, "done\n", "", [])
    stopped = "import os, time; os.kill(os.getppid(), 15); time.sleep(60)"
    assert python(stopped, *on_sim).returncode == -signal.SIGTERM


def test_a_private_pools_failure_is_explained_too(python, driver):
    script = """
import torch
kept = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
    torch.empty(1 << 40, dtype=torch.uint8, device="cuda")
"""
    verdict = python(script, *EXPLAIN, **driver).stderr
    assert "1.00 TiB failed with 64.00 MiB live" in verdict and line_of(script, "1 << 40") in verdict, verdict


JOB = """
import subprocess, sys, torch
free = torch.cuda.mem_get_info()[0]
model = torch.nn.Sequential(*[part for _ in range(8) for part in (torch.nn.Linear(1024, 1024), torch.nn.GELU())]).cuda()
optimizer, losses, rows = torch.optim.Adam(model.parameters()), [], free // (4096 * 16 * 24)
for step in range(100):
    if CAUSE == "neighbour" and step == 6:
        torch.cuda.empty_cache()
        grab = f"import torch; x = torch.empty({free // 400 * 95}, device=0); print(flush=True); open(0).read()"
        neighbour = subprocess.Popen([sys.executable, "-E", "-c", grab], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        neighbour.stdout.readline()
    batch = torch.randn(rows * (30 if CAUSE == "batch" and step == 6 else 1), 1024, device="cuda")
    loss = model(batch).square().mean()  # training
    optimizer.zero_grad(), loss.backward(), optimizer.step()
    check = model(batch).square().mean()  # validation
    losses.append(check if CAUSE == "list" else check.item())
    del check
"""


@pytest.mark.gpu
@pytest.mark.parametrize("cause", ["list", "batch", "neighbour"])
def test_planted_causes_are_named(python, cause):
    result = python(JOB.replace("CAUSE", repr(cause)), *EXPLAIN)
    verdict = result.stderr.partition("umpool: out of memory in process")[2]
    print(verdict)
    assert result.returncode == 1 and "CUDA out of memory" in result.stderr, result.stderr
    leaks = re.findall(r"What \S*(script.py:\d+ in )<module> allocates grows", verdict)
    outsized = re.findall(r"outsized: \S*(script.py:\d+ in )", verdict)
    # A kept loss keeps its graph, which keeps its batch.
    assert (re.findall(r"Verdict: ([a-z ]*)\.", verdict), leaks, outsized) == {
        "list": (["too much live"], [line_of(JOB, "# validation"), line_of(JOB, "randn")], []),
        "batch": (["too much live"], [], [line_of(JOB, "# training")]),
        "neighbour": (["memory used outside the pool"], [], []),
    }[cause]


@pytest.mark.gpu
def test_a_backward_pass_counts_for_its_caller(python):
    script = """
import torch
weights = torch.ones(1 << 24, device="cuda", requires_grad=True)
(weights * 2).sum().backward()
torch.empty(1 << 40, device="cuda")
"""
    verdict = python(script, *EXPLAIN).stderr
    assert re.search(rf"64.00 MiB +50% +\S*{line_of(script, 'backward')}", verdict), verdict


@pytest.mark.gpu
def test_cupy_at_its_own_limit(python):
    script = """
import cupy
kept = []
while True:
    kept.append(cupy.zeros(1 << 20) + 1)
"""
    verdict = python(script, *EXPLAIN, CUPY_GPU_MEMORY_LIMIT=str(256 << 20)).stderr
    assert "the limit is 256.00 MiB" in verdict, verdict
    assert re.search(rf"What \S*{line_of(script, 'append')}<module> allocates grows", verdict), verdict
