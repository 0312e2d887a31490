"""Builds the C library, the preload and the command with cargo, and puts them and the header in the package.

UMPOOL_PREBUILD names versions of PyTorch, as `prebuild.py` takes them, whose subclass the package is to bring.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parents[2]
PREBUILD = os.environ.get("UMPOOL_PREBUILD", "").split()


class BuildWithLibrary(build_py):
    def run(self) -> None:
        # An earlier build may have left files that no longer belong.
        shutil.rmtree(Path(self.build_lib, "umpool"), ignore_errors=True)
        super().run()
        command = ["cargo", "build", "--release", "--locked", "-p", "umpool-c", "-p", "umpool-cuda", "-p", "umpool"]
        output = subprocess.check_output([*command, "--message-format=json-render-diagnostics"], cwd=ROOT)
        built = [name for line in output.splitlines() for name in json.loads(line).get("filenames", [])]
        binaries = [name for name in built if Path(name).match("libumpool*.so") or Path(name).name == "umpool"]
        for file in (*binaries, ROOT / "bindings/c/include/umpool.h", *ROOT.glob("LICENSE-*")):
            shutil.copy(file, Path(self.build_lib, "umpool"))
        if PREBUILD:
            script = Path(__file__).with_name("prebuild.py")
            subprocess.run([sys.executable, "-B", script, "--package", self.build_lib, *PREBUILD], check=True)


class WithBinaries(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class ForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    version=re.findall(r'^version = "(.*)"', (ROOT / "Cargo.toml").read_text(), re.MULTILINE)[0],
    setup_requires=["pip"] if PREBUILD else [],
    distclass=WithBinaries,
    cmdclass={"build_py": BuildWithLibrary, "bdist_wheel": ForAnyPython},
)
