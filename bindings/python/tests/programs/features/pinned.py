"""Pinned host memory."""

import torch
from common import MIB, SLOW, full, warm_up
from torch import cuda


def pin(size, value=None):
    tensor = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    return tensor if value is None else tensor.fill_(value)


def statistics():
    def reading():
        stats = cuda.host_memory_stats()
        # The keys changed in PyTorch 2.10.
        return stats["allocated_bytes.current" if "active_bytes.current" in stats else "reserved_bytes.current"]

    cuda.init()
    tensors = [pin(1126 * MIB)]
    held, address = reading(), tensors[0].data_ptr()
    tensors[0] = None
    tensors[0] = pin(1126 * MIB)
    seen = [
        tensors[0].data_ptr() == address,
        address % 4096,
        reading() == held,
        cuda.host_memory_stats()["num_host_alloc"],
    ]
    tensors.clear(), torch._C._host_emptyCache()
    return {"held": held, "seen": [*seen, reading(), cuda.host_memory_stats()["num_host_free"]]}


def non_blocking_copies():
    warm_up()
    seen = []
    for size, stream in [(100, cuda.Stream()), (8 * MIB, cuda.Stream()), (8 * MIB, cuda.current_stream())]:
        source, target = pin(size, 1), full(size - 10, 0)
        seen.append(source.is_pinned())
        address = source.data_ptr()
        cuda.synchronize()
        with cuda.stream(stream):
            cuda._sleep(SLOW)
            target.copy_(source[10:], non_blocking=True)
        del source
        later = [pin(size, 2) for _ in range(3)]
        cuda.synchronize()
        seen += [target.max().item(), pin(size).data_ptr() == address]
        del later
        torch._C._host_emptyCache()
    return seen


def copies_in_graphs():
    warm_up()
    graph, target, outside = cuda.CUDAGraph(), full(2 * MIB, 0), pin(MIB, 1)
    with cuda.graph(graph, capture_error_mode="relaxed"):
        inside = pin(MIB, 3)
        target[:MIB].copy_(outside, non_blocking=True)
        target[MIB:].copy_(inside, non_blocking=True)
        del inside
        _later = [pin(MIB, 9)]
    _later += [pin(MIB, 9) for _ in range(4)]
    outside.fill_(2)
    graph.replay()
    return target[:MIB].unique().tolist(), target[MIB:].unique().tolist()


def data_loader():
    rows = [torch.full((50_000 + 9_000 * index,), float(index)) for index in range(200)]
    loader = torch.utils.data.DataLoader(rows, batch_size=None, num_workers=2, pin_memory=True)
    sums = [batch.cuda(non_blocking=True).double().sum() for batch in loader]
    return [each.item() for each in sums]
