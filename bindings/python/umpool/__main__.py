"""`python -m umpool run SCRIPT ...` runs an unchanged program, and its child processes, on umpool."""

import argparse
import os
import sys

from ._library import HERE, Error
from ._pools import configure_devices


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m umpool")
    run = parser.add_subparsers(required=True, dest="command").add_parser(
        "run", help="run a program with PyTorch and CuPy on umpool"
    )
    run.add_argument("--config", metavar="FILE", help="the config for the devices' pools [default: UMPOOL_CONFIG]")
    run.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module's name")
    run.add_argument("script", metavar="SCRIPT")
    run.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...")
    options = parser.parse_args()
    if config := options.config or os.environ.get("UMPOOL_CONFIG"):
        os.environ["UMPOOL_CONFIG"] = os.path.abspath(config)
    try:
        configure_devices()
    except Error as error:
        parser.exit(2, f"error: {error}\n")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE / "_startup"), os.environ.get("PYTHONPATH")]))
    os.execv(sys.executable, [sys.executable, *["-m"] * options.is_module, options.script, *options.arguments])


main()
