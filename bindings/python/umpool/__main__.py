"""`python -m umpool run SCRIPT ...` runs an unchanged program, and its child processes, on umpool.

Any other command, such as `report`, goes to the `umpool` program that the package brings.
"""

import argparse
import os
import shutil
import sys
import sysconfig
from pathlib import Path

from ._library import HERE, Error
from ._pools import configure_devices

_PROGRAM = str(HERE / "umpool")
_ITS_COMMANDS = {
    "report": "write a page that shows where a trace's memory goes, and why it ran out",
    "tune": "search pool settings for some traces",
    "replay": "run traces through pools",
    "check": "check a config file",
    "preset": "print a config file to start from",
    "devices": "list the devices",
}


def _command(script: str) -> list[str] | None:
    """How to run a Python program, or else a command such as `torchrun`."""
    # This environment's commands come first, even if it is not activated.
    program = shutil.which(script, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    if os.path.isfile(script):
        with open(script, "rb") as file:
            start = file.readline(256)
        is_foreign = start.startswith(b"\x7fELF") or (start.startswith(b"#!") and b"python" not in start)
        is_command = is_foreign and os.access(script, os.X_OK) and not script.endswith(".py")
        return [os.path.abspath(script)] if is_command else [sys.executable, script]
    if program and not os.path.exists(os.path.join(script, "__main__.py")):
        return [program]
    return [sys.executable, script] if os.path.exists(script) or script == "-" else None


def _extend(variable: str, item: str) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [os.environ.get(variable), item]))


def _preload(trace: str | None) -> None:
    library = HERE / "libumpool_cuda.so"
    # A space ends an entry of LD_PRELOAD, and not one of LD_LIBRARY_PATH.
    if has_space := " " in str(library):
        _extend("LD_LIBRARY_PATH", str(HERE))
    _extend("LD_PRELOAD", library.name if has_space else str(library))
    if trace:
        os.environ["UMPOOL_TRACE"] = os.path.abspath(trace)
        # The library takes a file that has rows for another process's.
        if "{" not in trace and not Path(trace).is_fifo():
            Path(trace).write_bytes(b"")


def main() -> None:
    if sys.argv[1:] and sys.argv[1] in _ITS_COMMANDS:
        os.execv(_PROGRAM, ["umpool", *sys.argv[1:]])
    parser = argparse.ArgumentParser(prog="python -m umpool")
    commands = parser.add_subparsers(required=True, dest="command")
    run = commands.add_parser("run", help="run a program with PyTorch and CuPy on umpool")
    for name, summary in _ITS_COMMANDS.items():
        commands.add_parser(name, help=summary)
    run.add_argument("--config", metavar="FILE", help="the config for the devices' pools [default: UMPOOL_CONFIG]")
    run.add_argument("--preload", action="store_true", help="serve the CUDA allocations of all other libraries too")
    run.add_argument("--trace", metavar="FILE", help="record those, for `umpool report`; it implies --preload")
    run.add_argument("--explain", action="store_true", help="if it runs out of memory, say why and write a report")
    run.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module's name")
    run.add_argument("script", metavar="SCRIPT", help="a Python program, or a command such as torchrun")
    run.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...")
    options = parser.parse_args()
    if config := options.config or os.environ.get("UMPOOL_CONFIG"):
        os.environ["UMPOOL_CONFIG"] = os.path.abspath(config)
    try:
        configure_devices()
    except Error as error:
        parser.exit(2, f"error: {error}\n")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE / "_startup"), os.environ.get("PYTHONPATH")]))
    try:
        if options.preload or options.trace:
            _preload(options.trace)
    except OSError as error:
        parser.exit(2, f"error: cannot record to {options.trace}: {error.strerror}\n")
    try:
        command = [sys.executable, "-m", options.script] if options.is_module else _command(options.script)
        if command is None:
            parser.exit(2, f"error: {options.script} is neither a file nor a command on the PATH\n")
        if options.explain:
            command = [_PROGRAM, "explain", "--", *command]
        os.execv(command[0], [*command, *options.arguments])
    except OSError as error:
        parser.exit(2, f"error: {options.script}: {error.strerror}\n")


main()
