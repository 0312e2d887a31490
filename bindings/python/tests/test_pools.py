import ctypes
import gc

import pytest

import umpool

SIM = "providers.gpu = { kind = 'sim', size = '1GiB' }\n[pools.main]\n"
MIB = 1 << 20


def test_a_pool_allocates_counts_and_trims():
    pools = umpool.open(SIM)
    pool = pools["main"]
    block = pool.alloc(10 * MIB, stream=0x1000)
    assert list(pools) == ["main"] and pool.memory == "sim device"
    assert pool.stats()["live_bytes"] == 10 * MIB
    assert f'umpool_live_bytes{{pool="main",kind="stream"}} {10 * MIB}' in pools.prometheus()
    pool.free(block, stream=0x1000)
    pool.trim()
    assert pool.stats()["held_bytes"] == 0 < pool.stats()["peak_held_bytes"]
    pool.reset_peaks()
    assert pool.stats()["peak_held_bytes"] == 0


def test_blocks_grow_and_sleep():
    pool = umpool.open("providers.ram.kind = 'os'\npools.main.kind = 'stream'")["main"]
    block, neighbour, cache = pool.alloc(20 * MIB), pool.alloc(2 * MIB), pool.alloc_reserved(0, 1 << 36)
    pool.resize_reserved(cache, 4 * MIB)
    for address, text in (block, b"moved"), (cache + 3 * MIB, b"stays"):
        ctypes.memmove(address, text, 5)
    block = pool.realloc(pool.realloc(block, 40 * MIB), 80 * MIB, stream=0)
    pool.sleep()
    pool.free(neighbour)
    with pytest.raises(umpool.Error, match="asleep"):
        pool.alloc(1)
    assert pool.stats()["held_bytes"] == 0
    pool.wake()
    assert (ctypes.string_at(block, 5), ctypes.string_at(cache + 3 * MIB, 5)) == (b"moved", b"stays")


def test_a_pool_outlives_its_set():
    pool = umpool.open(SIM)["main"]
    gc.collect()
    pool.free(pool.alloc(100))
    assert pool.stats()["live_blocks"] == 0


def test_mistakes_are_exceptions(tmp_path):
    with pytest.raises(umpool.Error, match="config:3: unknown key `limt`; did you mean `limit`"):
        umpool.open(SIM + "limt = 1")
    with pytest.raises(umpool.Error, match="missing"):
        umpool.open_file(tmp_path / "missing.toml")
    pool = umpool.open(SIM)["main"]
    with pytest.raises(umpool.Error, match="not the start of a live block"):
        pool.free(4096)
    with pytest.raises(ValueError, match="-1"):
        pool.alloc(-1)
    with pytest.raises(ValueError, match="null character"):
        umpool.open(SIM + "\0limit = 1")


def test_a_handler_runs_before_the_out_of_memory_error():
    pool = umpool.open(SIM)["main"]
    pool.set_limit(64 * MIB)
    spare = [pool.alloc(40 * MIB)]
    pool.on_out_of_memory(lambda size: spare and pool.free(spare.pop()))
    assert pool.alloc(40 * MIB) and not spare
    with pytest.raises(MemoryError, match=r"asked for 40\.00 MiB, with 40\.00 MiB live"):
        pool.alloc(40 * MIB)


def test_each_device_gets_its_own_pool_on_first_use(python, tmp_path):
    (tmp_path / "sim.toml").write_text(SIM)
    result = python(
        """
import umpool
assert umpool.stats() == {}
for device in (3, 0, 3):
    umpool.device_pool(device).alloc(400 << 20)
print({name: stats["live_bytes"] >> 20 for name, stats in umpool.stats().items()})
umpool.configure_devices("sim.toml")
""",
        UMPOOL_CONFIG="sim.toml",
    )
    assert result.stdout == "{'device0': 400, 'device3': 800}\n"
    assert "too late to choose a config" in result.stderr


def test_run_takes_a_command(python, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "tool").mkdir()
    (tmp_path / "bin/tool").write_text('#!/bin/sh\necho "$@" "$PYTHONPATH"\nexit 3')
    (tmp_path / "bin/tool").chmod(0o755)
    for name in ("tool", "bin/tool"):
        result = python("", "-m", "umpool", "run", name, "--flag", PATH=str(tmp_path / "bin"))
        assert result.returncode == 3 and result.stdout.startswith("--flag script.py") and "_startup" in result.stdout
    result = python("", "-m", "umpool", "run", "missing")
    assert result.returncode == 2 and "missing is neither a file nor a command" in result.stderr


def test_run_installs_in_a_script_and_its_children(python, tmp_path):
    (tmp_path / "cupy.py").write_text("class cuda:\n    def set_allocator(allocate): print(allocate.__module__)\n")
    script = "import cupy, subprocess, sys\nsubprocess.run([sys.executable, '-c', 'import cupy'])\nsys.exit(7)"
    result = python(script, "-m", "umpool", "run")
    assert (result.returncode, result.stdout.split()) == (7, ["umpool.cupy"] * 2)
    result = python(script, "-m", "umpool", "run", "--config", "missing.toml")
    assert result.returncode == 2 and "missing.toml" in result.stderr
