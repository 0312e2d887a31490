"""`python -m umpool run --preload`."""

import pytest

RUN = ["-m", "umpool", "run"]


def test_the_package_brings_the_preload(python):
    script = "print('libumpool_cuda.so' in open('/proc/self/maps').read())"
    assert [python(script, *RUN, *flags).stdout for flags in ([], ["--preload"])] == ["False\n", "True\n"]
    refused = python(script, *RUN, "--trace", "missing/trace.csv")
    assert refused.returncode == 2 and "cannot record to missing/trace.csv" in refused.stderr


@pytest.mark.gpu
def test_nccl_and_graphs_work_on_its_blocks_beside_pytorchs_pool(python, tmp_path):
    script = """
import torch, torch.distributed as dist
dist.init_process_group("nccl", "file://" + __file__ + ".store", world_size=1, rank=0)
values, graph = torch.arange(1 << 20, device="cuda"), torch.cuda.CUDAGraph()
dist.all_reduce(values)
gathered = torch.empty_like(values)
with torch.cuda.graph(graph):
    dist.all_gather_into_tensor(gathered, values * 2)
graph.replay()
print(int(gathered.sum()))
del graph
dist.destroy_process_group()
"""
    # By default NCCL maps pages of its own, and so would not call cuMemAlloc.
    result = python(script, *RUN, "--trace", "trace.csv", NCCL_CUMEM_ENABLE="0")
    assert result.stdout.endswith(f"{(1 << 40) - (1 << 20)}\n"), result.stderr
    assert ",allocate," in (tmp_path / "trace.csv").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_pytorchs_own_allocators_run_on_it(python, tmp_path, backend):
    import umpool

    script = """
import torch, torch.multiprocessing as mp

def add(tensor):
    tensor += 1
    torch.cuda.synchronize()

if __name__ == "__main__":
    torch.manual_seed(0)
    total = sum(float(torch.rand(size, device="cuda").sort()[0][size // 2]) for size in range(1, 1 << 24, 999_983))
    torch.cuda.empty_cache()
    shared = torch.ones(1000, device="cuda")
    if torch.cuda.get_allocator_backend() == "native":
        child = mp.get_context("spawn").Process(target=add, args=(shared,))
        child.start(), child.join()
    print(total, float(shared.sum()))
"""
    settings = {"PYTORCH_CUDA_ALLOC_CONF": f"backend:{backend}"}
    preload = {"LD_PRELOAD": f"{umpool.__path__[0]}/libumpool_cuda.so", "UMPOOL_TRACE": "trace.csv"}
    own, pooled = python(script, **settings), python(script, **settings, **preload)
    assert own.stdout and pooled.stdout == own.stdout, pooled.stderr
    assert (tmp_path / "trace.csv").read_text().count(",allocate,") > 10
