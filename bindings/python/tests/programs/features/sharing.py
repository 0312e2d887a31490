"""CUDA tensors in other processes."""

import os
import signal

import torch
from common import MIB, SLOW, full, scattered, warm_up
from torch import cuda
from torch.multiprocessing.reductions import reduce_tensor

spawn = torch.multiprocessing.get_context("spawn")


def consume(inbox, outbox):
    while (message := inbox.get()) is not None:
        tensor = message if torch.is_tensor(message) else message[0](*message[1])
        answer = [tensor.min().item(), tensor.max().item()]
        tensor += 1
        cuda.synchronize()
        del tensor, message
        outbox.put(answer)


def start(target):
    inbox, outbox = spawn.SimpleQueue(), spawn.Queue()
    child = spawn.Process(target=target, args=(inbox, outbox), daemon=True)
    child.start()
    return child, inbox.put, lambda: outbox.get(timeout=120)


def queues():
    child, send, receive = start(consume)
    pool, seen = cuda.MemPool(), []
    with cuda.use_mem_pool(pool):
        private = full(MIB, 4)
    stitched, _others = scattered(lambda size: full(size, 3))
    for tensor in (full(10, 1), full(5 * MIB, 2)[1000:], stitched, private):
        for message in (tensor, reduce_tensor(tensor)):
            send(message)
            seen.append([receive(), tensor.min().item(), tensor.max().item()])
    send(None), child.join()
    return seen, child.exitcode


def sent_tensors_come_back():
    """Each is dropped here while the consumer still has it."""
    child, send, receive = start(consume)
    seen = []
    for step in range(30):
        send(full(100 * MIB, step))
        seen.append(receive())
    send(None), child.join()
    held = cuda.max_memory_reserved()
    cuda.ipc_collect()
    return {"held": held, "seen": seen, "left": cuda.memory_allocated()}


def read_slowly(inbox, outbox):
    warm_up()
    tensor, side = inbox.get(), cuda.Stream()
    copy = torch.empty_like(tensor)
    cuda.synchronize()
    with cuda.stream(side):
        cuda._sleep(SLOW)
        copy.copy_(tensor)
    del tensor
    cuda.synchronize()
    outbox.put([copy.min().item(), copy.max().item()])


def dropped_under_a_reader():
    child, send, receive = start(read_slowly)
    send(full(64 * MIB, 5))
    return receive(), child.join(), child.exitcode


def keep(inbox, outbox):
    tensor = inbox.get()
    outbox.put(tensor.max().item())
    signal.pause()


def a_consumer_dies():
    child, send, receive = start(keep)
    send(full(200 * MIB, 1))
    seen = [receive()]
    os.kill(child.pid, signal.SIGKILL), child.join()
    seen += [full(200 * MIB, 2).max().item(), cuda.ipc_collect(), cuda.empty_cache(), cuda.memory_allocated()]
    return {"held": cuda.memory_reserved(), "seen": seen}


class OnDevice(torch.utils.data.Dataset):
    def __init__(self):
        self.table = torch.arange(64, device="cuda")

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.table[index].expand(100_000) * 2


def data_loader():
    loader = torch.utils.data.DataLoader(OnDevice(), 4, num_workers=2, multiprocessing_context="spawn", timeout=120)
    return [batch.sum().item() for batch in loader]


def add_up(inbox, outbox):
    tensors = []
    while (tensor := inbox.get()) is not None:
        tensors.append(tensor)
    outbox.put(sum(tensor.sum().item() for tensor in tensors))
    tensors.clear()


def many_small_tensors():
    child, send, receive = start(add_up)
    for index in range(1200):
        send(full(index % 5, index % 3))
    send(None)
    return receive(), child.join(), cuda.ipc_collect(), cuda.memory_allocated()
