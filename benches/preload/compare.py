"""Runs unchanged CUDA programs with `umpool run` and without, in turns, on a GPU that nothing else is using.

Each program prints `result ...` and `seconds ...`. Memory is the most that the device has in use, context included, as
NVML gives it about every millisecond. It is read in runs of their own, since reading it slows the driver's calls.
"""

import argparse
import shlex
import statistics
import subprocess
import sys
import time

import pynvml


def run(command: list[str], watches: bool) -> tuple[dict[str, str], int]:
    """What it printed, and its peak in MiB."""
    device = pynvml.nvmlDeviceGetHandleByIndex(0)
    peak = before = pynvml.nvmlDeviceGetMemoryInfo(device).used
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while watches and process.poll() is None:
            peak = max(peak, pynvml.nvmlDeviceGetMemoryInfo(device).used)
            time.sleep(0.001)
        lines = process.communicate()[0].splitlines()
    if process.returncode:
        raise ChildProcessError(f"{shlex.join(command)} ended with {process.returncode}")
    return {key: value for key, _, value in (line.partition(" ") for line in lines)}, (peak - before) >> 20


def compare(program: str, rounds: int, explains: bool) -> bool:
    launchers = ["umpool run --", "umpool run --explain --"] if explains else ["", "umpool run --"]
    commands = [shlex.split(f"{launcher} {program}") for launcher in launchers]
    watched = [run(command, True) for command in commands]
    timed = [[run(command, False)[0] for command in commands] for _ in range(rounds)]
    results = {printed["result"] for pair in [[side[0] for side in watched], *timed] for printed in pair}
    cells = []
    for side, (_, peak) in enumerate(watched):
        times = [float(pair[side]["seconds"]) for pair in timed]
        cells += [f"{statistics.median(times):.3f} s ({min(times):.3f} to {max(times):.3f})", f"{peak} MiB"]
    print(f"| {program} | {' | '.join(cells)} | {'same' if len(results) == 1 else results} |", flush=True)
    return len(results) == 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--explain", action="store_true", help="compare `umpool run` with that flag and without")
    parser.add_argument("programs", nargs="+", metavar="COMMAND", help="such as ./thrust or 'python on_jax.py'")
    options = parser.parse_args()
    pynvml.nvmlInit()
    other = "With --explain" if options.explain else "With umpool"
    print(f"| Program | Time | Peak | {other} | Peak | Results |\n|---|--:|--:|--:|--:|---|")
    agreed = [compare(program, options.rounds, options.explain) for program in options.programs]
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
