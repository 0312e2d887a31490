"""Eager and compiled JAX steps on arrays of several sizes, with XLA's `cuda_async` allocator."""

import os
import time
from typing import Any

os.environ |= {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

import jax
import jax.numpy as jnp


def mix(values: Any) -> Any:
    return jnp.cumsum(values * 31 + 7) % 1009


def step(size: int, seed: int) -> int:
    values = compiled(jnp.arange(size, dtype=jnp.uint32) + seed)
    return int(jnp.concatenate([values, values[::-1] ^ values]).sum())


compiled, sizes = jax.jit(mix), [1 << 16, 3 << 20, 40 << 20]
total = sum(step(size, 0) for size in sizes)
start = time.perf_counter()
total += sum(step(sizes[seed % 3], seed) for seed in range(1200))
print(f"result {total}\nseconds {time.perf_counter() - start}")
