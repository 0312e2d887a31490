"""Trains a small model, with PyTorch and CuPy on one umpool pool."""

import cupy
import torch

import umpool

umpool.torch.install()
umpool.cupy.install()

model = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 10)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for rows in (1000, 4000, 2000):
    batch = torch.from_dlpack(cupy.random.rand(rows, 512, dtype=cupy.float32))
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

print("PyTorch's tensors:", torch.cuda.memory_allocated(), "bytes")
print("The shared pool:", umpool.device_pool(0).stats())
