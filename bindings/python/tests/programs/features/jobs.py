"""Real programs, with random weights."""

import hashlib
import os

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch
import transformers
from common import start_nccl

VOCABULARY = 8000


def llama(**settings):
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4, "num_attention_heads": 8}
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes, **settings))


def tokens(*shape):
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(sum(shape)))


def outcome(tensors):
    held, digest = torch.cuda.max_memory_reserved(), hashlib.sha256()
    for tensor in tensors:
        assert tensor.isfinite().all()
        digest.update(tensor.detach().float().cpu().numpy().tobytes())
    return {"held": held, "digest": digest.hexdigest()}


def batches():
    return [tokens(8, 128 + 37 * step % 300) for step in range(12)]


def trainer():
    model = llama()
    settings = transformers.TrainingArguments(
        "out", per_device_train_batch_size=1, num_train_epochs=1, bf16=True, save_strategy="no", report_to=[]
    )
    dataset = [{"input_ids": batch, "labels": batch} for batch in batches()]
    transformers.Trainer(model, settings, train_dataset=dataset, data_collator=lambda rows: rows[0]).train()
    return outcome(model.parameters())


def static_cache_generate():
    """This compiles the decoding step with graph trees."""
    model = llama().bfloat16().eval()
    settings = {"max_new_tokens": 24, "do_sample": False, "cache_implementation": "static", "pad_token_id": 0}
    outputs = [model.generate(tokens(4, 64).cuda(), **settings) for _ in range(2)]
    assert any(segment["segment_pool_id"] != (0, 0) for segment in torch.cuda.memory_snapshot())
    return outcome(outputs)


def generate_batch():
    model = llama().bfloat16().eval()
    settings = transformers.GenerationConfig(max_new_tokens=16, do_sample=False, eos_token_id=-1, pad_token_id=0)
    cache = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=512, use_cuda_graph=True)
    results = model.generate_batch([tokens(20 + 9 * index).tolist() for index in range(6)], settings, cache)
    outputs = [results[name].generated_tokens for name in sorted(results)]
    assert [len(output) for output in outputs] == [16] * 6
    return outcome([torch.tensor(outputs)])


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = llama()

        def training_step(self, batch):
            return self.model(batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module, loader = Module(), torch.utils.data.DataLoader(batches(), batch_size=None, pin_memory=True, num_workers=2)
    lightning.Trainer(max_epochs=1, precision="bf16-mixed", barebones=True).fit(module, loader)
    return outcome(module.parameters())


def train(model, forward, inputs):
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in inputs:
        forward(batch.cuda()).backward()
        optimizer.step(), optimizer.zero_grad()


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    start_nccl()
    model = llama()
    for module in (*model.model.layers, model):
        fully_shard(module)
    train(model, lambda batch: model(batch, labels=batch).loss, batches())
    result = outcome(weight.to_local() for weight in model.parameters())
    torch.distributed.destroy_process_group()
    return result


def reduce_overhead_training():
    model = llama(use_cache=False)
    forward = torch.compile(lambda batch: model(batch, labels=batch).loss, mode="reduce-overhead")
    train(model, forward, [tokens(8, 256).roll(step) for step in range(8)])
    assert any(segment["segment_pool_id"] != (0, 0) for segment in torch.cuda.memory_snapshot())
    return outcome(model.parameters())
