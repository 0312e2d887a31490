"""Runs seeded multi-stream programs that are valid by the rules of PyTorch's own allocator, and no more careful.

usage: random_programs.py COUNT     Prints, as JSON, a hash of what each one read, or null if that was wrong.

Each tensor holds one known value throughout. Reads copy samples of it to a table, often behind a slow kernel.
"""

import hashlib
import json
import random
import sys
from dataclasses import dataclass, field

import torch

STEPS = 120
SAMPLES = 64
MOST_LIVE = 10
MOST_WORDS = 6 << 20


@dataclass
class Held:
    tensor: torch.Tensor
    value: int
    # The stream of its allocation; None for a graph's output, whose memory no stream gets back.
    own: int | None
    # A stream and an event each.
    written: tuple
    reads: list = field(default_factory=list)
    graph: torch.cuda.CUDAGraph | None = None


class Program:
    def __init__(self, seed, streams, table):
        self.rng, self.table = random.Random(seed), table
        self.streams = self.rng.sample(streams, self.rng.randint(2, len(streams)))
        self.live, self.expected = [], []
        # For each stream, the uses of its freed blocks that it must wait for before it next allocates.
        self.debts = [[] for _ in self.streams]

    def any_stream(self):
        return self.rng.randrange(len(self.streams))

    def follow(self, stream, uses):
        for other, event in uses:
            if other != stream:
                self.streams[stream].wait_event(event)

    def queue(self, stream, work):
        """Queues work, at times behind a slow kernel. Gives its result, and the stream with the event after it."""
        with torch.cuda.stream(self.streams[stream]):
            if self.rng.random() < 0.3:
                torch.cuda._sleep(self.rng.randint(100_000, 3_000_000))
            return work(), (stream, self.streams[stream].record_event())

    def words(self):
        return self.rng.choice(
            [self.rng.randint(SAMPLES, 1 << self.rng.randint(7, 20)), self.rng.randint(SAMPLES, MOST_WORDS)]
        )

    def allocate(self):
        own, value, words = self.any_stream(), self.rng.randrange(1 << 20), self.words()
        self.follow(own, self.debts[own])
        self.debts[own] = []
        with torch.cuda.stream(self.streams[own]):
            tensor = torch.full((words,), value, dtype=torch.int32, device="cuda")
        self.live.append(Held(tensor, value, own, (own, self.streams[own].record_event())))

    def capture(self):
        graph, value, words = torch.cuda.CUDAGraph(), self.rng.randrange(1 << 20), self.words()
        with torch.cuda.graph(graph):
            output = torch.full((words,), value - 1, dtype=torch.int32, device="cuda") + 1
        self.live.append(Held(output, value, None, self.queue(self.any_stream(), graph.replay)[1], graph=graph))

    def read(self, held):
        stream, row = self.any_stream(), self.table[len(self.expected)]
        self.follow(stream, [held.written])
        samples = held.tensor[:: len(held.tensor) // SAMPLES][:SAMPLES]
        held.reads.append(self.queue(stream, lambda: row.copy_(samples))[1])
        self.expected.append(held.value)

    def write(self, held):
        stream = self.any_stream()
        self.follow(stream, [held.written, *held.reads])
        held.written, held.reads = self.queue(stream, lambda: held.tensor.add_(3))[1], []
        held.value += 3

    def free(self, held):
        self.live = [other for other in self.live if other is not held]
        uses, way = [held.written, *held.reads], self.rng.random()
        if held.own is None:
            return
        if way < 0.2:
            for stream, _ in uses:
                held.tensor.record_stream(self.streams[stream])
        elif way < 0.4:
            self.follow(held.own, uses)
        else:
            self.debts[held.own] += uses

    def step(self):
        choice = self.rng.random()
        if choice < 0.004:
            torch.cuda.empty_cache()
        elif self.rng.randrange(MOST_LIVE) >= len(self.live):
            self.capture() if choice < 0.02 else self.allocate()
        else:
            (self.read if choice < 0.5 else self.write if choice < 0.58 else self.free)(self.rng.choice(self.live))

    def run(self):
        for _ in range(STEPS):
            self.step()
        torch.cuda.synchronize()
        seen = self.table[: len(self.expected)].cpu()
        is_right = bool((seen == torch.tensor(self.expected, dtype=torch.int32)[:, None]).all())
        return hashlib.sha256(seen.numpy().tobytes()).hexdigest()[:12] if is_right else None


if __name__ == "__main__":
    streams = [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in range(4))]
    table = torch.empty(STEPS, SAMPLES, dtype=torch.int32, device="cuda")
    print(json.dumps([Program(seed, streams, table).run() for seed in range(int(sys.argv[1]))]))
