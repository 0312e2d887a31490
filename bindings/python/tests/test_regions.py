"""Regions, and overflow, under PyTorch."""

import pytest

RUN = ("-m", "umpool", "run")
START = """
import threading, pytest, torch, umpool
from umpool.torch import region
MIB = 1 << 20
def empty(size): return torch.empty(size * MIB, dtype=torch.uint8, device="cuda")
def figure(name, key="live_bytes"): return umpool.stats().get("device0" + name, {}).get(key, 0) // MIB
"""


@pytest.fixture
def check(python, tmp_path):
    def run(script, settings="", **environment):
        (tmp_path / "pools.toml").write_text(f"providers.gpu.kind = 'cuda'\n[pools.main]\n{settings}")
        result = python(START + script, *RUN, "--config", "pools.toml", **environment)
        assert result.returncode == 0, result.stderr
        return result.stderr

    return run


def test_regions_nest_sleep_by_themselves_and_count_in_pytorchs_figures(check, driver):
    script = """
torch.cuda.memory._record_memory_history()
with region("weights") as weights:
    a, others = empty(64), []
    with region("cache") as cache:
        b = empty(32)
    thread = threading.Thread(target=lambda: others.append(empty(4)))
    thread.start(), thread.join()
    c = empty(16)
    c.record_stream(torch.cuda.Stream())
    with torch.cuda.use_mem_pool(private := torch.cuda.MemPool()):
        d = empty(20)
assert [figure(name) for name in ("", "/weights", "/cache")] == [4, 80, 32]
assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (136 * MIB, 136 * MIB)
assert sum(segment["allocated_size"] for segment in torch.cuda.memory_snapshot()) == 136 * MIB
weights.sleep(), region("never used").sleep()
assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (136 * MIB, 56 * MIB)
with pytest.raises(RuntimeError, match="device0/weights.*asleep"), weights:
    empty(1)
del c
empty(1), torch.cuda.empty_cache(), torch.cuda.memory._snapshot()
weights.wake()
assert (figure("/weights", "held_bytes"), torch.cuda.memory_allocated()) == (64, 120 * MIB)
"""
    check(script, **driver)


@pytest.mark.parametrize(
    ("settings", "start"),
    [
        ("limit = '256MiB'", ""),
        ("budget = 'all'\n[pools.cache]\nbudget = 'all'\nlimit = '220MiB'\n[budgets]\nall = '256MiB'", ""),
        ("", "torch.cuda.set_per_process_memory_fraction(256.5 * MIB / torch.cuda.mem_get_info()[1])"),
    ],
)
def test_one_limit_covers_them_all(check, driver, settings, start):
    script = """
empty(200)
with region("cache") as cache:
    kept = empty(200)
with pytest.raises(torch.OutOfMemoryError):
    empty(100)
cache.sleep(keep_contents=False)
other = empty(100)
with pytest.raises(umpool.OutOfMemoryError):
    cache.wake()
del other
cache.wake()
"""
    check(start + script, settings, **driver)


def test_overflow_warns_once_and_empty_cache_moves_tensors_back(check, driver):
    script = """
usual, *extra = empty(200), empty(100), empty(64)
assert figure("", "overflow_bytes") > 100
del usual
torch.cuda.empty_cache()
assert (figure("", "overflow_bytes"), figure("", "held_bytes")) == (0, 164)
"""
    assert check(script, "limit = '256MiB'\noverflow = '1GiB'", **driver).count("overflow to host pages") == 1


def test_a_region_needs_umpool(python, driver):
    assert "regions need PyTorch on umpool" in python(START + "region('a')", **driver).stderr


@pytest.mark.gpu
def test_graphs_in_a_region_stay_on_umpool_and_replay_after_a_sleep(check):
    script = """
with region("weights") as weights:
    model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 1024)).cuda()
    x = torch.randn(2048, 1024, device="cuda")
    with torch.no_grad():
        model(x)
weights.sleep()
# cuBLAS's workspace was first needed inside the region.
square = torch.ones(512, 8192, device="cuda")
for product in square @ square.T, torch.nn.functional.linear(square, square, square[:, 0] * 0):
    assert (product == 8192).all()
weights.wake()

def step():
    model.zero_grad()
    model(x).square().mean().backward()
    return model[0].weight.grad * 1000

side = torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    expected = step()
torch.cuda.synchronize(), model.zero_grad()
first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
with region("graphs") as graphs:
    with torch.cuda.graph(first, stream=side):
        between = step()
        with pytest.raises(umpool.Error, match="capture"):
            weights.sleep()
    held = figure("/graphs", "held_bytes")
    with torch.cuda.graph(second, pool=first.pool(), stream=side):
        result = between + torch.ones(4096, 1024, device="cuda")
        del between
assert figure("/graphs", "held_bytes") == held > 64
assert not [segment for segment in torch.cuda.memory_snapshot() if segment["segment_pool_id"] != (0, 0)]
for keeps in True, False:
    first.replay()
    weights.sleep(), graphs.sleep(keeps)
    assert figure("/graphs", "held_bytes") == figure("/weights", "held_bytes") == 0
    empty(1024).fill_(255), torch.cuda.empty_cache()
    weights.wake(), graphs.wake()
    keeps or first.replay()
    second.replay()
    assert torch.equal(result, expected + 1)
graphs.sleep(), weights.sleep()
with torch.cuda.graph(other := torch.cuda.CUDAGraph()):
    square.uniform_(2, 3)
other.replay(), torch.cuda.synchronize(), graphs.wake(), weights.wake()
assert square.min() >= 2
del first, second, result
model.zero_grad()
for _ in range(1000):
    torch.cuda.synchronize(), torch.cuda.empty_cache(), threading.Event().wait(0.005)
    if not figure("/graphs", "held_bytes"):
        break
assert not figure("/graphs", "held_bytes")
"""
    check(script)


@pytest.mark.gpu
def test_a_region_can_be_first_used_in_a_capture(check):
    script = """
graph, x = torch.cuda.CUDAGraph(), torch.ones(1 << 22, device="cuda") + 1
with torch.cuda.graph(graph), region("late") as late:
    y = x + 1
graph.replay(), late.sleep(), late.wake()
assert figure("/late") == 16 and (y == 3).all()
"""
    check(script)
