"""Runs real programs, unchanged, on glibc's malloc, jemalloc, mimalloc and umpool, in turns.

It needs python3, sqlite3, g++, perl, redis-server, redis-benchmark and rg, all linked to a malloc dynamically.
Time is the median on the clock. Memory is the median of the kernel's peak resident size.
"""

import argparse
import hashlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).parent
Environment = dict[str, str]
# Seconds, MiB and the output.
Outcome = tuple[float, float, bytes]


def wait(process: "subprocess.Popen[bytes]") -> float:
    """Its peak in MiB. The kernel's figure for a child starts at its parent's size, so `time` is put between them."""
    assert process.stderr
    *complaints, peak = process.stderr.read().splitlines()
    if process.wait():
        raise ChildProcessError(f"{process.args!r} ended with {process.returncode}: {complaints!r}")
    return int(peak) / 1024


def start(command: list[str], environment: Environment, output: int) -> "subprocess.Popen[bytes]":
    settings = [f"{name}={value}" for name, value in environment.items()]
    line = ["time", "-f", "%M", "env", *settings, *command]
    return subprocess.Popen(line, cwd=HERE, stdout=output, stderr=subprocess.PIPE)


def plain(*command: str, is_sorted: bool = False) -> Callable[[Environment], Outcome]:
    def run(environment: Environment) -> Outcome:
        with tempfile.TemporaryFile() as output:
            began = time.perf_counter()
            peak = wait(start(list(command), environment, output.fileno()))
            seconds = time.perf_counter() - began
            output.seek(0)
            return seconds, peak, b"".join(sorted(output) if is_sorted else output)

    return run


def redis(environment: Environment) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        socket = f"{folder}/socket"
        options = ["--port", "0", "--unixsocket", socket, "--save", "", "--dir", folder]
        server = start(["redis-server", *options], environment, subprocess.DEVNULL)
        while not os.path.exists(socket) and server.poll() is None:
            time.sleep(0.01)
        load = ["redis-benchmark", "-q", "-s", socket, "-n", "500000", "-P", "32", "-d", "100"]
        began = time.perf_counter()
        subprocess.run([*load, "-r", "500000", "-t", "set,get,hset,sadd"], check=True, stdout=subprocess.DEVNULL)
        subprocess.run([*load, "-t", "incr,lpush"], check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - began
        # The first load's keys are random, so only the second's are the same in each run.
        questions = b"get counter:__rand_int__\nllen mylist\nshutdown nosave\n"
        answers = subprocess.run(["redis-cli", "-s", socket], input=questions, capture_output=True).stdout
        return seconds, wait(server), answers


PROGRAMS = {
    "CPython": plain("PYTHONMALLOC=malloc", "PYTHONHASHSEED=0", sys.executable, "syntax_trees.py"),
    "SQLite": plain("sqlite3", ":memory:", ".read orders.sql"),
    "C++ compile": plain("g++", "-std=c++20", "-O2", "-S", "-o", "-", "library.cpp"),
    "Perl": plain("PERL_HASH_SEED=0", "perl", "words.pl"),
    "Redis": redis,
    "ripgrep": plain(
        "rg", "-j4", "-no", r"\b[a-z]+_[a-z_]+\((\w+ \*?\w+,? ?)+\)", *["/usr/include"] * 8, is_sorted=True
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--jemalloc", default="libjemalloc.so.2")
    parser.add_argument("--mimalloc", default="libmimalloc.so.2")
    parser.add_argument("--umpool", default=str(HERE.resolve().parents[1] / "target/release/libumpool_malloc.so"))
    parser.add_argument("programs", nargs="*", metavar="PROGRAM", default=list(PROGRAMS), help=", ".join(PROGRAMS))
    options = parser.parse_args()
    # Some programs are linked to jemalloc, so even glibc must be asked for.
    libraries = ["libc.so.6", options.jemalloc, options.mimalloc, options.umpool]
    for library in libraries:
        if complaint := subprocess.run(["true"], env={"LD_PRELOAD": library}, capture_output=True).stderr:
            sys.exit(complaint.decode())
    print("| Seconds, MiB | glibc | jemalloc | mimalloc | umpool | Time | Memory |\n|---|--:|--:|--:|--:|--:|--:|")
    ratios = []
    for name in options.programs:
        rounds = [[PROGRAMS[name]({"LD_PRELOAD": library}) for library in libraries] for _ in range(options.rounds)]
        if len({hashlib.sha256(output).digest() if output else object() for row in rounds for *_, output in row}) > 1:
            sys.exit(f"{name}: the outputs differ")
        times = [statistics.median(run[0] for run in runs) for runs in zip(*rounds, strict=True)]
        peaks = [statistics.median(run[1] for run in runs) for runs in zip(*rounds, strict=True)]
        ratios.append([figures[3] / min(figures[1:3]) for figures in (times, peaks)])
        cells = [f"{seconds:.2f}, {peak:.0f}" for seconds, peak in zip(times, peaks, strict=True)]
        spread = sorted(row[3][0] / min(times[1:3]) for row in rounds)
        cells += [f"{ratios[-1][0]:.2f} ({spread[0]:.2f} to {spread[-1]:.2f})", f"{ratios[-1][1]:.2f}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    means = [f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True)]
    print(f"| Geomean | | | | | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
