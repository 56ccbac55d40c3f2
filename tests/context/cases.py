"""Tiny models and batches for long context, and the comparison with plain transformers on one process."""

import copy

import torch
import transformers as tf

import precisionwrap as pw
from tests.helpers import DEVICE, distance

SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.1,
    "pad_token_id": 0,
}
KINDS = ("plain", "packed", "left-padded", "right-padded")


def tiny(config=tf.LlamaConfig, attention=None, **changes):
    torch.manual_seed(0)
    return tf.AutoModelForCausalLM.from_config(
        config(**SIZES | changes), attn_implementation=attention
    ).train()


def batch(kind="plain", length=37, rows=2, seed=0):
    """The first third has no targets, so that with four ranks one has none at all. Padding does have some."""
    ids = torch.randint(4, 127, (rows, length), generator=torch.Generator().manual_seed(seed))
    index, row = torch.arange(length), torch.arange(rows)[:, None]
    inputs = {"input_ids": ids, "labels": ids.masked_fill(index <= length // 3, -100)}
    if kind == "packed":
        second, third = length // 7 + row, length * 3 // 5
        inputs["position_ids"] = index - torch.where(index >= third, third, (index >= second) * second)
    if kind == "left-padded":
        inputs["attention_mask"] = (index >= row * (length // 2)).long()
    if kind == "right-padded":
        inputs["attention_mask"] = (index < length - row * (length // 3)).long()
    if kind == "with gaps":
        inputs["attention_mask"] = (index % 5 != row + 1).long()
    return {name: value.to(DEVICE) for name, value in inputs.items()} | {"use_cache": False}


def split(model, backend, context, policy="fp32", **options):
    config = pw.BackendConfig(backend, context=context)
    return pw.wrap_model(copy.deepcopy(model), policy, config, **options)


def plain_result(model, batches):
    """Each batch's loss, and the gradient of their mean."""
    model = copy.deepcopy(model).to(DEVICE)
    losses = [model(**inputs).loss for inputs in batches]
    torch.stack(losses).mean().backward()
    grads = {}
    for name, param in model.named_parameters():
        if param.requires_grad:
            grads[name] = torch.zeros_like(param) if param.grad is None else param.grad
    return [loss.item() for loss in losses], grads


def result(wrapped, inputs):
    wrapped.zero_grad()
    loss = wrapped(**inputs).loss
    loss.backward()
    grads = pw.full_grads(wrapped)
    return loss.item(), {name: grad.to(DEVICE) for name, grad in grads.items()}


def errors(wrapped, model, kind, **extra):
    """The relative errors of the loss and the gradient. Each context group gets a batch of its own."""
    index, count = pw.data_split(wrapped)
    batches = [batch(kind, seed=seed) | extra for seed in range(count)]
    losses, expected = plain_result(model, batches)
    loss, grads = result(wrapped, batches[index])
    return abs(loss / losses[index] - 1), distance(grads, expected)


def saved_bytes(wrapped, inputs):
    """What autograd keeps of one forward, by whole storages, and without the weights."""
    weights = {param.untyped_storage().data_ptr() for param in wrapped.parameters()}
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = wrapped(**inputs).loss
    loss.backward()
    return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)
