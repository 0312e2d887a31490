"""Five PyTorch workloads with random weights, each in a process of its own. Prints one JSON line for each.

`compare_torch.py` runs this for every allocator. The traces in `traces/` are the first round of each workload.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torchvision
import transformers as tf

DEV = "cuda"
rng = random.Random()
# One round of a workload. After each step it yields a number that depends on the step's output.
Round = Callable[[], Iterator[Any]]


def build(cls: Any, config: Any, dtype: Any = torch.float32) -> Any:
    with torch.device(DEV):
        return cls(config).to(dtype)


def tokens(batch: int, length: int, vocab: int) -> Any:
    return torch.randint(3, vocab, (batch, length), device=DEV)


def train(model: Any, steps: int, loss_of: Callable[[], Any]) -> Round:
    model.train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)

    def run() -> Iterator[Any]:
        for _ in range(steps):
            with torch.autocast(DEV, dtype=torch.bfloat16):
                loss = loss_of()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
            yield loss.detach()

    return run


def lm_loss(model: Any, batch: int, length: int, vocab: int) -> Any:
    ids = tokens(batch, length, vocab)
    return model(input_ids=ids, labels=ids).loss


def llama(layers: int, hidden: int = 1024) -> Any:
    return tf.LlamaConfig(
        vocab_size=32000,
        hidden_size=hidden,
        intermediate_size=hidden * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )


def gpt2_train() -> Round:
    model = build(tf.GPT2LMHeadModel, tf.GPT2Config())
    return train(model, 10, lambda: lm_loss(model, 8, 1024, 50257))


def llama_finetune_varlen() -> Round:
    model = build(tf.LlamaForCausalLM, llama(12))
    model.gradient_checkpointing_enable()
    return train(model, 20, lambda: lm_loss(model, 8, rng.randint(128, 2048), 32000))


def llama_generate() -> Round:
    model = build(tf.LlamaForCausalLM, llama(6, 2048), torch.bfloat16).eval()

    def run() -> Iterator[Any]:
        for _ in range(6):
            ids = tokens(rng.randint(4, 48), rng.randint(64, 1500), 32000)
            options = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
            yield model.generate(ids, attention_mask=torch.ones_like(ids), **options).sum()

    return run


def resnet50_multiscale() -> Round:
    model = torchvision.models.resnet50().to(DEV)

    def loss() -> Any:
        side = 32 * rng.randint(5, 12)
        images = torch.randn(64, 3, side, side, device=DEV)
        return torch.nn.functional.cross_entropy(model(images), torch.randint(0, 1000, (64,), device=DEV))

    return train(model, 16, loss)


def bert_serve_4streams() -> Round:
    model = build(tf.BertModel, tf.BertConfig(), torch.float16).eval()
    streams = [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()

    def run() -> Iterator[Any]:
        for batch in range(120):
            with torch.no_grad(), torch.cuda.stream(streams[batch % 4]):
                ids = tokens(rng.randint(1, 256), rng.randint(16, 512), 30000)
                total = model(input_ids=ids).pooler_output.sum(dtype=torch.float32)
            yield total

    return run


WORKLOADS = {
    workload.__name__: workload
    for workload in (gpt2_train, llama_finetune_varlen, llama_generate, resnet50_multiscale, bert_serve_4streams)
}


def emptying(run: Round) -> Round:
    def steps() -> Iterator[Any]:
        for output in run():
            torch.cuda.empty_cache()
            yield output

    return steps


def timed(run: Round) -> tuple[list[float], float]:
    """The round's outputs, and its milliseconds a step. Every round has the same shapes."""
    rng.seed(7)
    began = time.perf_counter()
    outputs = list(run())
    torch.cuda.synchronize()
    step_ms = (time.perf_counter() - began) * 1e3 / len(outputs)
    return [float(output) for output in outputs], step_ms


def take_turns(run: Round, rounds: int, turns: int | None) -> Iterator[tuple[list[float], float]]:
    """Times each round. Given a file descriptor, it says "ready" after each, and then waits for a byte there."""
    for _ in range(rounds):
        yield timed(run)
        if turns is not None:
            print("ready", flush=True)
            os.read(turns, 1)


def measure(name: str, options: argparse.Namespace, turns: int | None) -> None:
    torch.manual_seed(7)
    torch.use_deterministic_algorithms(options.deterministic)
    free_at_start, total = torch.cuda.mem_get_info()
    if options.cap_mib:
        torch.cuda.set_per_process_memory_fraction((options.cap_mib << 20) / total)
    result: dict[str, Any] = {"workload": name, "allocator": torch.cuda.get_allocator_backend()}
    try:
        run = emptying(WORKLOADS[name]()) if options.empty_cache else WORKLOADS[name]()
        outputs, times = zip(*take_turns(run, options.rounds, turns), strict=True)
        result["checksum"] = hashlib.sha256(repr(outputs).encode()).hexdigest()[:12]
        result["step_ms"] = [round(step_ms, 3) for step_ms in times]
    except torch.OutOfMemoryError:
        result["out_of_memory"] = True
    # Without a cap, none of the allocators gives memory back, so the driver's last count is its highest.
    result["driver_mib"] = (free_at_start - torch.cuda.mem_get_info()[0]) >> 20
    result["reserved_mib"] = torch.cuda.max_memory_reserved() >> 20
    result["allocated_mib"] = torch.cuda.max_memory_allocated() >> 20
    print(json.dumps(result), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=4, help="the first is cold")
    parser.add_argument("--deterministic", action="store_true", help="needs CUBLAS_WORKSPACE_CONFIG=:4096:8")
    parser.add_argument("--cap-mib", type=int, help="PyTorch's memory fraction, as a size")
    parser.add_argument("--empty-cache", action="store_true", help="call empty_cache after every step")
    parser.add_argument("--turns", action="store_true", help="wait for a byte of input after each round")
    options = parser.parse_args()
    turns = os.dup(0) if options.turns else None  # a child's own standard input is closed
    tf.logging.set_verbosity_error()
    _ = tf.GPT2LMHeadModel, tf.LlamaForCausalLM, tf.BertModel  # imported once, before the forks
    for name in options.names or WORKLOADS:
        child = multiprocessing.get_context("fork").Process(target=measure, args=(name, options, turns))
        child.start()
        child.join()
        if child.exitcode:
            raise SystemExit(f"{name} failed")


if __name__ == "__main__":
    main()
