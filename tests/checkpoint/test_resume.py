"""The same run, after any move."""

import itertools
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import precisionwrap as pw
from precisionwrap.checkpoint.tensors import Reader
from precisionwrap.checkpoint.to_export import export_checkpoint
from precisionwrap.errors import PrecisionWarning
from precisionwrap.policy.sources import preset_names
from precisionwrap.runtime.runtime import runtime_of
from tests.helpers import (  # fmt: skip
    DISTRIBUTED,
    NO_CLIP,
    Dot,
    assert_identical,
    distance,
    on_ranks,
    rank,
    step,
    tensor,
    wrapped_sgd,
)
from tests.zoo import LLAMA, MODELS, SMALL, train, wrapped_adamw

LAYOUTS = [("single", 1), *((name, size) for name in DISTRIBUTED for size in (1, 2, 3))]
TWEAKS = {"fp8": {"float8": {"emulate": True}}, "fp16_master": {"loss_scale": {"growth_interval": 2}}}


def everything(model, optimizer):
    """Whole weights, hidden bits and optimizer state, whatever the layout."""
    runtime, mine = runtime_of(model), []
    for shard in runtime.shards():
        if shard.owner and shard.start < shard.stop:
            state = optimizer.state.get(shard.param, {})
            pieces = {
                "": shard.local,
                ":hidden": shard.hidden,
                ":step": torch.tensor(float(state.get("step", 0))),
            }
            pieces |= {f":{key}": shard.flat(state[key]) for key in ("exp_avg", "exp_avg_sq") if key in state}
            mine += [
                (shard.name + key, shard.shape, piece.cpu().clone())
                for key, piece in pieces.items()
                if piece is not None
            ]
    mine += [
        (name, buffer.shape, buffer.cpu().flatten()) for name, buffer in model.named_buffers() if rank() == 0
    ]
    parts = {}
    for name, shape, piece in itertools.chain(*runtime.ranks.all.gather(mine)):
        parts.setdefault((name, shape), []).append(piece)
    return {
        name: pieces[0] if name.endswith(":step") else torch.cat(pieces).view(shape)
        for (name, shape), pieces in parts.items()
    }


@pytest.mark.sweep
@on_ranks(policy=preset_names())
def test_a_resumed_run_is_bit_identical(backend, policy, tmp_path):
    case, options = LLAMA if policy == "fp8" else MODELS["custom_norm"], TWEAKS.get(policy, {})
    model, optimizer = wrapped_adamw(case, policy, backend, **options)
    train(case, model, optimizer, range(3))
    optimizer.param_groups[0]["lr"] = 0.003
    pw.save_checkpoint(tmp_path / "at3", model, optimizer, extra={"step": 3, "rank": rank()})
    resumed = wrapped_adamw(case, policy, backend, seed=1, **options)
    case.loss(resumed[0], 0)  # leaves gathered weights behind
    assert pw.load_checkpoint(tmp_path / "at3", *resumed) == {"step": 3, "rank": 0}
    assert_identical(everything(*resumed), everything(model, optimizer))
    train(case, model, optimizer, range(3, 6))
    train(case, *resumed, range(3, 6))
    assert_identical(everything(*resumed), everything(model, optimizer))
    assert resumed[1].last_step == optimizer.last_step


POLICIES = ("fp32_master", "bf16_master24", "bf16_8bit")


def save_one(backend, policy, path):
    model, optimizer = wrapped_adamw(SMALL, policy, backend, clip=NO_CLIP)
    train(SMALL, model, optimizer, range(2), same_data=True)
    pw.save_checkpoint(path, model, optimizer)
    saved = everything(model, optimizer)
    train(SMALL, model, optimizer, [2], same_data=True)
    return saved, everything(model, optimizer)


def load_all(backend, size, saves):
    for policy in POLICIES:
        model, optimizer = wrapped_adamw(SMALL, policy, backend, seed=1, clip=NO_CLIP)
        for path, (saved_policy, saved_size, saved, then) in saves.items():
            if saved_policy == policy:
                pw.load_checkpoint(path, model, optimizer)
                assert_identical(everything(model, optimizer), saved)
                train(SMALL, model, optimizer, [2], same_data=True)
                if 3 not in (size, saved_size):  # a third of a gradient is not exact
                    assert_identical(everything(model, optimizer), then)


@pytest.mark.slow
def test_every_layout_loads_every_other(ranks, tmp_path):
    saves = {}
    for index, (backend, size) in enumerate(LAYOUTS):
        path, policy = tmp_path / f"{backend}{size}", POLICIES[(index + index // 3) % 3]
        saves[path] = (policy, size, *ranks(size)(save_one, backend, policy, path)[0])
    for backend, size in LAYOUTS:
        ranks(size)(load_all, backend, size, saves)


@on_ranks()
def test_hidden_bits_come_back(backend, tmp_path):
    def build():
        return wrapped_sgd(Dot([1.0]), "bf16_master24", backend, 2**-12, dither=False, clip=NO_CLIP)

    unbroken, resumed = build(), build()
    for index in range(16):
        if index == 4:
            pw.save_checkpoint(tmp_path / "at4", *unbroken)
            pw.load_checkpoint(tmp_path / "at4", *resumed)
        for run in (unbroken, resumed) if index >= 4 else (unbroken,):
            step(*run, tensor([1.0]))
    assert pw.full_state_dict(resumed[0])["w"].item() == 0.99609375
    assert_identical(everything(*resumed), everything(*unbroken))


MOVES = [
    ("bf16_pure", "bf16_sr", "weights from bfloat16 to float32"),
    ("fp32_master", "bf16_8bit", "moments from float32 to int8"),
    ("bf16_8bit", "fp32_master", "moments from int8 to float32"),
    ("bf16_master24", "fp32", "hidden bits into the weights"),
    ("fp32", "bf16_master24", "weights into 8 hidden bits"),
]


@pytest.mark.sweep
@on_ranks("single", "fsdp1", "fsdp2", move=MOVES)
def test_another_policy_converts_and_says_so(backend, move, tmp_path):
    first, second, said = move
    model, optimizer = wrapped_adamw(SMALL, first, backend)
    other = wrapped_adamw(SMALL, second, backend, seed=1, options={"fused": True})
    train(SMALL, model, optimizer, range(4))
    pw.save_checkpoint(tmp_path / "saved", model, optimizer)
    with pytest.warns(PrecisionWarning, match=said):
        pw.load_checkpoint(tmp_path / "saved", *other)
    moves = []
    for run in ((model, optimizer), other):
        before = pw.full_state_dict(run[0])
        train(SMALL, *run, [4])
        moves.append(
            {name: after.float() - before[name] for name, after in pw.full_state_dict(run[0]).items()}
        )
    assert distance(*moves) < 0.25  # with fresh moments it is about 1
    assert distance(pw.full_state_dict(other[0]), pw.full_state_dict(model)) < 0.01


@pytest.mark.sweep
@on_ranks(name=["resnet", "lora"])
def test_buffers_and_adapters_with_a_stock_optimizer(backend, name, tmp_path):
    case = MODELS[name]

    def build():
        model = pw.wrap_model(case.build(), "fp32_master", backend)
        return model, torch.optim.NAdam(model.parameters())

    def run(model, optimizer):
        case.loss(model, rank()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return pw.full_state_dict(model)

    first, second = build(), build()
    run(*first)
    pw.save_checkpoint(tmp_path / "saved", *first, trainable_only=True)
    pw.load_checkpoint(tmp_path / "saved", *second)
    assert_identical(run(*second), run(*first))
    keys = Reader(next((tmp_path / "saved").glob("data-*")))._entries
    assert all("lora_" in key for key in keys) == (name == "lora")


FIXTURE = Path(__file__).with_name("format1")


@on_ranks("single", ("fsdp2", 3))
def test_format_1_still_loads(backend, tmp_path):
    """The fixture was written by two fsdp1 ranks. It must never be written again."""
    expected = load_file(FIXTURE / "expected.safetensors")
    for policy in POLICIES:
        model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))
        model = pw.wrap_model(model, pw.load_policy(policy, loss_scale={"init": 4}), backend)
        optimizer = pw.wrap_optimizer(torch.optim.AdamW(pw.param_groups(model, 0.0)), model)
        assert pw.load_checkpoint(FIXTURE / policy, model, optimizer) == {"step": 3}
        assert_identical(
            {f"{policy}/{k}": v for k, v in everything(model, optimizer).items()},
            {k: v for k, v in expected.items() if k.startswith(f"{policy}/")},
        )
        assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["weight_decay"]) == (0.01, 0.1)
        optimizer.backward(model(tensor([[1, 2, 3], [3, 1, 0]])).square().mean())
        optimizer.step()
        assert optimizer.last_step.loss_scale == 128
        export_checkpoint(FIXTURE / policy, tmp_path / str(rank()))
        torch.testing.assert_close(
            load_file(tmp_path / str(rank()) / "model.safetensors")["0.weight"],
            expected[f"{policy}/0.weight"],
            rtol=2**-7 if policy == "bf16_master24" else 0,  # its hidden bits decide the rounding, by chance
            atol=0,
        )
