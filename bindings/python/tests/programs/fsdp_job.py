"""Trains 16 shapes of model under FSDP2, with a side stream that prefetches data. Prints each one's weights' hash.

Each shape runs in a process of its own, so that it meets a pool that earlier ones have not filled.
"""

import hashlib
import itertools
import json
import multiprocessing
import os
import tempfile

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

STEPS = 6
ROWS = 256
# Stands for a model that is large enough for the host to run ahead of the device.
LAG = 400_000_000  # cycles


class Block(nn.Module):
    def __init__(self, width, factor):
        super().__init__()
        self.layers = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, factor * width), nn.GELU(), nn.Linear(factor * width, width)
        )

    def forward(self, x):
        return x + self.layers(x)


class Prefetcher:
    """Makes part of the next batch in each hook, on a stream of its own that waits for nothing."""

    def __init__(self, width):
        self.stream, self.width, self.parts = torch.cuda.Stream(), width, []
        self.generator = torch.Generator("cuda").manual_seed(1)

    def hook(self, *_):
        with torch.cuda.stream(self.stream):
            rows = self.width << len(self.parts) % 3
            self.parts.append(torch.randn(rows, self.width, device="cuda", generator=self.generator))

    def batch(self):
        self.hook()
        with torch.cuda.stream(self.stream):
            rows = torch.cat(self.parts)
            batch = rows.repeat(ROWS // len(rows) + 1, 1)[-ROWS:].clone()
        self.parts.clear()
        torch.cuda.current_stream().wait_stream(self.stream)
        batch.record_stream(torch.cuda.current_stream())
        return batch


def train(width, depth, factor):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = nn.Sequential(*(Block(width, factor) for _ in range(depth)), nn.Linear(width, width))
    prefetcher = Prefetcher(width)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if factor == 4 else None, reduce_dtype=torch.float32)
    for block in model[:-1]:
        fully_shard(block, mp_policy=policy)
        block.layers.register_forward_hook(prefetcher.hook)
        block.layers[2].register_full_backward_hook(prefetcher.hook)
    fully_shard(model, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    for _ in range(STEPS):
        batch = prefetcher.batch()
        (model(batch).float() - batch).square().mean().backward()
        prefetcher.hook()
        torch.cuda._sleep(LAG)
        optimizer.step()
        optimizer.zero_grad()
    weights = torch.cat([weight.to_local().detach().flatten() for weight in model.parameters()]).cpu()
    return hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16] if weights.isfinite().all() else None


def train_alone(shape):
    torch.use_deterministic_algorithms(True)
    with tempfile.TemporaryDirectory() as folder:
        torch.distributed.init_process_group("nccl", init_method=f"file://{folder}/store", rank=0, world_size=1)
        result = train(*shape)
        torch.distributed.destroy_process_group()
    return str(shape), result


if __name__ == "__main__":
    import torch._dynamo  # the optimizer needs it, and it is slow to import in each child

    with multiprocessing.get_context("fork").Pool(4, maxtasksperchild=1) as pool:
        shapes = itertools.product((256, 640, 1024, 1536), (2, 5), (2, 4))
        print(json.dumps(dict(pool.map(train_alone, shapes, chunksize=1))))
