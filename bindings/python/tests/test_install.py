"""Putting PyTorch on umpool: too late, with its own settings, and without a compiler."""

import shutil
from pathlib import Path

import pytest

import umpool

RUN = ["-m", "umpool", "run"]
REPORT = "import torch\ntorch.empty(1, device='cuda')\nprint(torch.cuda.get_allocator_backend())"


def test_too_late_is_an_error(python, driver):
    assert "too late to install umpool" in python(f"{REPORT}\nimport umpool\numpool.torch.install()", **driver).stderr


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ("backend:cudaMallocAsync", "backend"),
        (
            "max_split_size_mb:64, backend:native, roundup_power2_divisions:[256:1,>:2]",
            "backend, max_split_size_mb, rou",
        ),
    ],
)
def test_other_settings_get_one_warning(python, driver, variable, settings, keys):
    result = python(REPORT, *RUN, **driver, **{variable: settings})
    assert (result.returncode, result.stdout) == (0, "umpool\n"), result.stderr
    assert result.stderr.count("umpool does not use") == 1 and f"does not use {keys}" in result.stderr


def test_settings_from_after_the_import_get_it_too(python, driver):
    script = (
        f"import os, torch\nos.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'backend:native,max_split_size_mb:64'\n{REPORT}"
    )
    result = python(script, *RUN, **driver)
    assert result.stdout == "umpool\n" and result.stderr.count("umpool does not use") == 1, result.stderr


def test_a_backend_that_is_chosen_already_stays(python, driver):
    script = "import torch, umpool\numpool.torch.install()\nprint(torch.cuda.get_allocator_backend())"
    result = python(script, **driver, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert result.stdout == "cudaMallocAsync\n" and "umpool is not installed" in result.stderr


def test_without_a_compiler_it_needs_a_prebuilt_subclass(python, driver, tmp_path):
    subclass = python("import umpool.torch\nprint(umpool.torch._subclass()._name)", **driver).stdout.strip()
    shutil.copytree(Path(umpool.__file__).parent, tmp_path / "umpool", ignore=shutil.ignore_patterns("_prebuilt"))
    bare = driver | {"CXX": "missing-compiler", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    result = python(REPORT, *RUN, **bare)
    assert result.returncode == 1 and "It needs a C++20 compiler" in result.stderr and not result.stdout
    (tmp_path / "umpool/_prebuilt").mkdir()
    shutil.copy(subclass, tmp_path / "umpool/_prebuilt")
    assert python(REPORT, *RUN, **bare).stdout == "umpool\n"
