"""Runs `workloads.py` on four allocators, one process at a time, and prints Markdown tables.

Other arguments go to `workloads.py`. With `--deterministic` or `--cap-mib`, only the native allocator and umpool run.

With `--reuse`, umpool runs with each value of `owner_stream_reuse`, beside expandable segments.

With `--explain`, umpool runs with that flag and without.

With `--turns`, the four processes stay alive together and take turns at the warm rounds. A busy host then slows them
alike, but the driver's count of memory means nothing, and the GPU needs 60 GiB.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

Result = dict[str, Any]
READY = "ready\n"
# Each allocator's arguments to Python, and its PYTORCH_CUDA_ALLOC_CONF.
ALLOCATORS = {
    "umpool": (["-m", "umpool", "run"], ""),
    "native": ([], ""),
    "expandable": ([], "expandable_segments:True"),
    "cudaMallocAsync": ([], "backend:cudaMallocAsync"),
}
# The values of `owner_stream_reuse` other than the default.
SOONER = ["when_done", "wait"]


def start(allocator: str, arguments: list[str]) -> subprocess.Popen[str]:
    launcher, settings = ALLOCATORS[allocator]
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": settings}
    if "--deterministic" in arguments:
        environment["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    command = [sys.executable, *launcher, str(Path(__file__).with_name("workloads.py")), *arguments]
    return subprocess.Popen(command, env=environment, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def read(process: subprocess.Popen[str]) -> str:
    """The process's next line, or nothing once it has ended well."""
    assert process.stdout
    line: str = process.stdout.readline()
    if not line and process.wait():
        raise SystemExit(f"{process.args!r} failed")
    if line != READY:
        print(line, end="", file=sys.stderr)
    return line


def give_turn(process: subprocess.Popen[str]) -> str:
    print(file=process.stdin, flush=True)
    return read(process)


def run_alone(allocator: str, arguments: list[str]) -> list[Result]:
    process = start(allocator, arguments)
    return [json.loads(line) for line in iter(lambda: read(process), "")]


def run_in_turns(allocators: list[str], arguments: list[str]) -> dict[str, list[Result]]:
    processes = {allocator: start(allocator, arguments) for allocator in allocators}
    results: dict[str, list[Result]] = {allocator: [] for allocator in allocators}
    order = deque(allocators)
    while True:
        lines = {allocator: read(process) for allocator, process in processes.items()}
        if not any(lines.values()):
            break
        while waiting := [allocator for allocator in order if lines[allocator] == READY]:
            lines |= {allocator: give_turn(processes[allocator]) for allocator in waiting}
            order.rotate()
        for allocator, line in lines.items():
            results[allocator].append(json.loads(line))
    return results


def table(title: str, results: dict[str, list[Result]], cell: Callable[[Result], object]) -> None:
    print(f"\n| {title} | {' | '.join(results)} |\n|---{'|--:' * len(results)}|")
    for row in zip(*results.values(), strict=True):
        cells = ["out of memory" if result.get("out_of_memory") else str(cell(result)) for result in row]
        print(f"| {row[0]['workload']} | {' | '.join(cells)} |")


def warm_step(result: Result) -> str:
    warm = result["step_ms"][1:]
    return f"{statistics.median(warm):.2f} ({min(warm):.2f} to {max(warm):.2f})" if warm else "no warm round"


def main() -> None:
    arguments = [argument for argument in sys.argv[1:] if argument not in ("--reuse", "--explain")]
    is_pair = any(argument.startswith(("--deterministic", "--cap-mib")) for argument in arguments)
    allocators = list(ALLOCATORS)[: 2 if is_pair else None]
    folder = tempfile.TemporaryDirectory()
    if "--reuse" in sys.argv:
        allocators = ["umpool", *SOONER, "expandable"]
        for reuse in SOONER:
            config = Path(folder.name, f"{reuse}.toml")
            config.write_text(f"providers.gpu.kind = 'cuda'\npools.main.owner_stream_reuse = '{reuse}'")
            ALLOCATORS[reuse] = (["-m", "umpool", "run", "--config", str(config)], "")
    if "--explain" in sys.argv:
        allocators, ALLOCATORS["explaining"] = ["umpool", "explaining"], (["-m", "umpool", "run", "--explain"], "")
    if "--turns" in arguments:
        results = run_in_turns(allocators, arguments)
    else:
        results = {allocator: run_alone(allocator, arguments) for allocator in allocators}
    table("Peak live, MiB", results, lambda result: result["allocated_mib"])
    table("Peak held, MiB", results, lambda result: result["reserved_mib"])
    if "--deterministic" in arguments:
        table("Checksum", results, lambda result: result["checksum"])
    if not is_pair and "--turns" not in arguments:
        table("The driver's count, MiB", results, lambda result: result["driver_mib"])
    if not is_pair:
        table("Warm step, ms: median (least to most)", results, warm_step)


if __name__ == "__main__":
    main()
