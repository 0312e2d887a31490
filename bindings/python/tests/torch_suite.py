"""Runs files of PyTorch's own tests on its native allocator and on umpool, and fails if a test passes only on native.

A failed test can leave a capture or a setting behind, so its process ends there and a new one takes the rest. Processes
share the GPU at first. Tests that PyTorch marks as serial, and those whose two outcomes differ, then have it alone.
"""

import argparse
import collections
import faulthandler
import importlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LAUNCHERS = {"native": [], "umpool": ["-m", "umpool", "run"]}
SECONDS_A_TEST = 150


def tests_in(file: Path) -> Iterator[unittest.TestCase]:
    """By class, since the files' `load_tests` refuses any script but their own."""
    sys.path.insert(0, str(file.parent))
    for member in list(vars(importlib.import_module(file.stem)).values()):
        if isinstance(member, type) and issubclass(member, unittest.TestCase):
            yield from map(member, unittest.defaultTestLoader.getTestCaseNames(member))


def is_serial(test: unittest.TestCase) -> bool:
    marks = getattr(getattr(test, test.id().rpartition(".")[2]), "pytestmark", [])
    return any(mark.name == "serial" for mark in marks)


def work(file: Path, results: Path, skip: str, is_alone: bool) -> None:
    """Runs tests until one fails. To claim a test is to make its folder, which gets its log and its outcome."""
    claims = os.dup(1)
    for test in tests_in(file):
        if re.search(skip, test.id()) or (is_serial(test) and not is_alone):
            continue
        try:
            (folder := results / test.id()).mkdir()
        except FileExistsError:
            continue
        os.write(claims, b".")
        (folder / "outcome").write_text("crashed or hung")
        with (folder / "log").open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        faulthandler.dump_traceback_later(SECONDS_A_TEST, exit=True)
        result = unittest.TextTestRunner().run(unittest.TestSuite([test]))
        outcome = "failed" if not result.wasSuccessful() else "skipped" if result.skipped else "passed"
        (folder / "outcome").write_text(outcome)
        if outcome == "failed":
            sys.exit(1)


def drain(file: Path, side: str, options: argparse.Namespace, is_alone: bool) -> None:
    """Starts processes until one gets through the file."""
    command = [sys.executable, *LAUNCHERS[side], __file__, str(file), "--skip", options.skip]
    command += ["--results", str(options.results / side), "--worker", "alone" if is_alone else "shared"]
    while True:
        # Not a pipe, which a test's forked child could keep open. Tests build different extensions under one name.
        with tempfile.TemporaryFile() as claims, tempfile.TemporaryDirectory() as builds:
            if not subprocess.call(command, stdout=claims, env={**os.environ, "TORCH_EXTENSIONS_DIR": builds}):
                return
            if not claims.tell():
                raise ChildProcessError(f"{file} ran no test on {side}")


def outcomes(results: Path) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for path in sorted(results.glob("*/*/outcome")):
        found[path.parent.name][path.parent.parent.name] = path.read_text()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--results", type=Path, required=True, help="a folder for the logs; a run goes on from there")
    parser.add_argument("--skip", default="^$", metavar="REGEX", help="the tests to leave out")
    parser.add_argument("--jobs", type=int, default=7, help="processes for each allocator")
    parser.add_argument("--worker", choices=["shared", "alone"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.files[0], options.results, options.skip, options.worker == "alone")
    for side in LAUNCHERS:
        (options.results / side).mkdir(parents=True, exist_ok=True)
    runs = [(file, side) for file in options.files for side in LAUNCHERS]
    with ThreadPoolExecutor(len(LAUNCHERS) * options.jobs) as threads:
        list(threads.map(lambda run: drain(*run, options, False), [run for run in runs for _ in range(options.jobs)]))
    for name, sides in outcomes(options.results).items():
        if len(set(sides.values())) > 1:
            for side in sides:
                shutil.rmtree(options.results / side / name)
    for run in runs:
        drain(*run, options, True)
    pairs = {name: (sides["native"], sides["umpool"]) for name, sides in outcomes(options.results).items()}
    print("| On native | On umpool | Tests |\n|---|---|--:|")
    for (native, ours), count in collections.Counter(pairs.values()).most_common():
        print(f"| {native} | {ours} | {count} |")
    if lost := [name for name, (native, ours) in pairs.items() if native == "passed" and ours != "passed"]:
        sys.exit("These pass only on native:\n" + "\n".join(lost))


if __name__ == "__main__":
    main()
