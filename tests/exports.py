"""Checks of `export` and `weights=` against a model's own `save_pretrained` and `from_pretrained`.

They run in one process, or on every rank of a group with one `folder` for all. A fault is an `AssertionError`.
"""

import json
import warnings

import torch
import torch.distributed as dist
import transformers
from accelerate import init_empty_weights
from safetensors.torch import load_file

import precisionwrap as pw
from precisionwrap.checkpoint.to_export import export_checkpoint
from tests.architectures import text_batch
from tests.helpers import rank


def check_export(model, folder, backend="single", outputs=None):
    """Check an fp32 model of transformers or diffusers. It is not wrapped, but its weights are changed a little.

    `outputs(model)` gives a tensor to compare after reloading. The default is a language model's logits.
    """
    outputs = outputs or _logits
    kind = type(model)
    if not _is_diffusers(kind) and type(model.config) is not kind.config_class:
        kind = (
            transformers.AutoModelForCausalLM
        )  # The type has a config of its own, and borrows another's class.
    with warnings.catch_warnings(action="ignore"):
        make_distinct(model)
        on_rank_0(lambda: model.save_pretrained(folder / "base"))
        for name, dtype in (("theirs", torch.float32), ("theirs-bf16", torch.bfloat16)):
            on_rank_0(_save_again, kind, folder / "base", dtype, folder / name)

        wrapped = pw.wrap_model(_load(kind, folder / "base"), "fp32", backend)
        pw.export(wrapped, folder / "ours")
        assert_same_files(folder / "ours", folder / "theirs")
        pw.export(wrapped, folder / "ours-bf16", "bfloat16")
        assert_same_files(folder / "ours-bf16", folder / "theirs-bf16")
        check_checkpoint_agrees(wrapped, folder)

        # Run on the CPU, where plain models are.
        reloaded, expected = _load(kind, folder / "ours"), _load(kind, folder / "base")
        for param in (*reloaded.parameters(), *expected.parameters()):
            param.data = (
                param.data.clone()
            )  # a product's last bit depends on how a mapped file aligns the weight
        assert torch.equal(outputs(reloaded), outputs(expected)), "the reloaded model's outputs differ"

        filled = pw.wrap_model(_empty_like(expected), "fp32", backend, weights=folder / "ours")
        assert_same_tensors(pw.full_state_dict(filled), expected.state_dict(), "read with weights=")
        pw.export(filled, folder / "again")
        assert_same_tensors(_tensors_in(folder / "again"), _tensors_in(folder / "theirs"), "exported again")


def check_checkpoint_agrees(wrapped, folder, **options):
    """The command line's export of a checkpoint is the live export, byte for byte."""
    pw.save_checkpoint(folder / "checkpoint", wrapped, **options)
    for dtype in (None, "bfloat16"):
        live, saved = folder / f"live-{dtype}", folder / f"saved-{dtype}"
        pw.export(wrapped, live, dtype)
        on_rank_0(export_checkpoint, folder / "checkpoint", saved, dtype)
        assert contents(saved) == contents(live), "the checkpoint's export differs from the model's"


def make_distinct(model):
    """Give each weight values of its own, so that one that is zero or constant cannot pass for another.

    bf16 holds them exactly, so the library's rounding and ours, which is stochastic, give the same files.
    """
    generator = torch.Generator().manual_seed(0)
    for param in model.parameters():
        if param.is_floating_point():
            param.data.add_(torch.randn(param.shape, generator=generator), alpha=0.01)
            param.data.copy_(param.data.bfloat16())


def assert_same_files(ours, theirs):
    """peft's model card is no part of an export."""
    ours, theirs = (_by_name(folder) for folder in (ours, theirs))
    theirs.pop("README.md", None)
    assert ours.keys() == theirs.keys(), f"the files are {sorted(ours)}, not {sorted(theirs)}"
    for name in ours:
        if name.endswith(".safetensors"):
            assert_same_tensors(load_file(ours[name]), load_file(theirs[name]), name)
        else:
            got, expected = (json.loads(files[name].read_text()) for files in (ours, theirs))
            keys = [
                key for key in {*got, *expected} if _unordered(got.get(key)) != _unordered(expected.get(key))
            ]
            assert not keys, f"{name} differs: " + str(
                {key: (got.get(key), expected.get(key)) for key in keys}
            )


def assert_same_tensors(got, expected, where):
    assert got.keys() == expected.keys(), (
        f"{where}: the names differ in {sorted(got.keys() ^ expected.keys())[:4]}"
    )
    for key, tensor in got.items():
        assert tensor.dtype == expected[key].dtype, (
            f"{where}: {key} is {tensor.dtype}, not {expected[key].dtype}"
        )
        assert torch.equal(tensor, expected[key]), f"{where}: {key} has another shape or other values"


def contents(folder):
    return {name: file.read_bytes() for name, file in _by_name(folder).items()}


def on_rank_0(action, *args):
    """The other ranks wait before it and after it."""
    if dist.is_initialized():
        dist.barrier()
    if rank() == 0:
        action(*args)
    if dist.is_initialized():
        dist.barrier()


def _by_name(folder):
    return {str(file.relative_to(folder)): file for file in folder.rglob("*") if file.is_file()}


def _tensors_in(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def _unordered(value):
    """peft writes sets of module names as lists."""
    names = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return sorted(value) if names else value


def _is_diffusers(kind):
    return kind.__module__.startswith("diffusers")


def _load(kind, folder, dtype=torch.float32):
    return kind.from_pretrained(folder, **{"torch_dtype" if _is_diffusers(kind) else "dtype": dtype}).eval()


def _save_again(kind, base, dtype, folder):
    _load(kind, base, dtype).save_pretrained(folder)
    if not _is_diffusers(kind):
        # transformers records its first weight's dtype, which in a few models is a protected one's.
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"dtype": str(dtype).removeprefix("torch.")}))


def _empty_like(model):
    with init_empty_weights():
        empty = (
            type(model).from_config(model.config) if _is_diffusers(type(model)) else type(model)(model.config)
        )
    getattr(empty, "tie_weights", lambda: None)()
    return empty


@torch.no_grad()
def _logits(model):
    return model(**text_batch()).logits
