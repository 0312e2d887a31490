"""Runs `workloads.py` on four allocators, one process at a time, and prints Markdown tables.

The arguments go to `workloads.py`. With `--deterministic` or `--cap-mib`, only the native allocator and umpool run.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Result = dict[str, Any]
# Each allocator's arguments to Python, and its PYTORCH_CUDA_ALLOC_CONF.
ALLOCATORS = {
    "umpool": (["-m", "umpool", "run"], ""),
    "native": ([], ""),
    "expandable": ([], "expandable_segments:True"),
    "cudaMallocAsync": ([], "backend:cudaMallocAsync"),
}


def run(allocator: str, arguments: list[str]) -> list[Result]:
    launcher, settings = ALLOCATORS[allocator]
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": settings}
    if "--deterministic" in arguments:
        environment["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    command = [sys.executable, *launcher, str(Path(__file__).with_name("workloads.py")), *arguments]
    output = subprocess.check_output(command, env=environment, text=True)
    print(output, end="", file=sys.stderr)
    return [json.loads(line) for line in output.splitlines()]


def table(title: str, results: dict[str, list[Result]], cell: Callable[[Result], object]) -> None:
    print(f"\n| {title} | {' | '.join(results)} |\n|---{'|--:' * len(results)}|")
    for row in zip(*results.values(), strict=True):
        cells = ["out of memory" if result.get("out_of_memory") else str(cell(result)) for result in row]
        print(f"| {row[0]['workload']} | {' | '.join(cells)} |")


def main() -> None:
    arguments = sys.argv[1:]
    is_pair = any(argument.startswith(("--deterministic", "--cap-mib")) for argument in arguments)
    results = {allocator: run(allocator, arguments) for allocator in list(ALLOCATORS)[: 2 if is_pair else None]}
    table("Peak held, MiB", results, lambda result: result["reserved_mib"])
    if "--deterministic" in arguments:
        table("Checksum", results, lambda result: result["checksum"])
    if not is_pair:
        table("The driver's count, MiB", results, lambda result: result["driver_mib"])
        table("Warm step, ms", results, lambda result: f"{min(result['step_ms']):.2f}")


if __name__ == "__main__":
    main()
