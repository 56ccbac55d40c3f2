"""What a rank reads, holds and gathers."""

import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import precisionwrap as pw
from precisionwrap.packed.store import Gather
from precisionwrap.shards.files import Stored
from tests.exports import on_rank_0
from tests.helpers import SHARDED, assert_identical, gathered, on_ranks, rank, world_size
from tests.packed.models import (
    PACKED,
    WEIGHTS,
    adapted,
    base,
    blocks,
    events,
    held_bytes,
    loss_of,
    policy,
    train,
)

pytestmark = pytest.mark.sweep

BYTES = {("nf4", "bfloat16"): 34, ("nf4", "float32"): 36, ("int8", "bfloat16"): 66, ("int8", "float32"): 68}


def without_base(model):
    """Only the adapters keep their values."""
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            if not param.requires_grad:
                setattr(module, name, nn.Parameter(param.to("meta", torch.float32), requires_grad=False))
    return model


@on_ranks(("fsdp2", 3), ("fsdp1", 3), "ddp", "single", form=["nf4", "int8"], dtype=["bfloat16", "float32"])
def test_a_rank_reads_and_holds_only_its_share_of_the_files(backend, form, dtype, tmp_path):
    on_rank_0(base("experts", getattr(torch, dtype)).save_pretrained, tmp_path)
    real = adapted("experts", getattr(torch, dtype))
    weights = sum(param.numel() for name, param in real.named_parameters() if PACKED.search(name))
    counts, read = [], Stored.read

    def counting(stored, start, stop):
        if len(stored.shape) == 3 or "_proj" in next(iter(stored.entries)):
            counts.append(stop - start)
        return read(stored, start, stop)

    with mock.patch.object(Stored, "read", counting):
        model = pw.wrap_model(without_base(adapted("experts")), policy(form=form), backend, weights=tmp_path)
    sharers = world_size() if backend in SHARDED else 1
    assert sum(counts) == weights / sharers
    assert held_bytes(model) == weights / 64 * BYTES[form, dtype] / sharers
    expected = pw.wrap_model(real, policy(form=form), backend)
    frozen = [{k: v for k, v in each.state_dict().items() if "lora_" not in k} for each in (model, expected)]
    assert_identical(*frozen)


@on_ranks("fsdp2", "ddp")
def test_a_function_or_rank_0_gives_the_values_and_the_originals_are_freed(backend):
    expected = pw.wrap_model(adapted(dtype=torch.float32), policy(), backend).state_dict()
    model = adapted(dtype=torch.float32, seed=rank())
    original = weakref.ref(blocks(model)[0].mlp.up_proj.weight)
    assert_identical(pw.wrap_model(model, policy(), backend).state_dict(), expected)
    assert original() is None

    source, empty = adapted(dtype=torch.float32), without_base(adapted(dtype=torch.float32))
    twin = dict(zip(empty.modules(), source.modules(), strict=True))

    def fill(module):
        module.load_state_dict(twin[module].state_dict())

    assert_identical(pw.wrap_model(empty, policy(), backend, weights=fill).state_dict(), expected)


@on_ranks(how=["keep", "recompute"])
def test_one_block_is_widened_at_a_time_and_none_between_passes(backend, how):
    model = adapted()
    if how == "recompute":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = pw.wrap_model(model, policy(), backend)
    memories, counts = set(), []

    def alive():
        return sum(not memory.expired() for memory in memories)

    def note(layer):
        memories.add(StorageWeakRef(layer.weight.untyped_storage()))
        counts.append(alive())

    def after(layer, args, output):
        note(layer)
        output.register_hook(lambda _: note(layer))

    for block in blocks(model):
        block.mlp.down_proj.base_layer.register_forward_hook(after)
    loss = loss_of(model)
    assert alive() == 0
    loss.backward()
    assert alive() == 0
    assert len(memories) == 6 and set(counts) == {1}
    assert held_bytes(model) == WEIGHTS * 34 / 64 / (2 if backend in SHARDED else 1)


@on_ranks(*SHARDED)
def test_the_next_block_is_gathered_while_this_one_works(backend):
    model = pw.wrap_model(adapted(), policy(), backend)
    for index, block in enumerate(blocks(model)):

        def work(layer, args, output, index=index):
            seen.append(("work", index))
            output.register_hook(lambda _: seen.append(("work", index)))

        block.mlp.register_forward_hook(work)
    wait = Gather.wait
    with events() as seen, mock.patch.object(Gather, "wait", lambda self: seen.append("wait") or wait(self)):
        train(model, 1)

    def passing(first, second, third):
        return [
            *(("gather", first), ("widen", first), "wait", ("gather", second), ("work", first)),
            *(("widen", second), "wait", ("gather", third), ("work", second)),
            *(("widen", third), "wait", ("work", third)),
        ]

    assert seen == passing(0, 1, 2) + passing(2, 1, 0)


@on_ranks("fsdp2")
def test_a_weight_that_cannot_be_packed_is_named_on_every_rank(backend):
    model = adapted()
    blocks(model)[2].mlp.down_proj.weight[-1, -1] = torch.inf
    with pytest.raises(pw.PolicyError, match="layers.2.mlp.down_proj.*NaN or infinity") as caught:
        pw.wrap_model(model, policy(), backend)
    assert len(set(gathered(str(caught.value)))) == 1
