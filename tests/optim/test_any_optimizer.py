"""Every optimizer under every policy, on one layout and across them."""

import copy
import gc
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.optim.optimizer import register_optimizer_step_post_hook

import precisionwrap as pw
from precisionwrap.describe.state_size import state_bytes
from precisionwrap.optim.step import chunked, whole_tensor
from precisionwrap.optim.step.stepper import Batch
from precisionwrap.runtime.runtime import runtime_of
from precisionwrap.shards.values import full_precision
from tests.helpers import (
    DEVICE,
    DISTRIBUTED,
    NO_CLIP,
    assert_identical,
    collectives,
    distance,
    gathered,
    on_ranks,
)
from tests.optim.others import (
    ELEMENTWISE,
    OPTIMIZERS,
    PER_TENSOR,
    Given,
    Lion,
    build,
    give_gradients,
    run,
    run_plain,
    snapshot,
)
from tests.zoo import SMALL, train


def small_chunks(size=64):
    return mock.patch.multiple(chunked, CPU_CHUNK=size, ACCELERATOR_CHUNK=size)


def test_all_of_torchs_optimizers_are_listed():
    names = {name for name in optim.__all__ if isinstance(getattr(optim, name), type)}
    assert names - {"Optimizer", "LBFGS", "SparseAdam"} <= OPTIMIZERS.keys()


@pytest.mark.slow
@on_ranks("single")
def test_steps_too_small_for_bf16_add_up():
    shapes, lr, steps = [(96, 64)], 6e-4, range(20)  # the weights' spacing is 8e-3
    start = Given(shapes).w0.detach().flatten()
    for name in OPTIMIZERS:
        due = run_plain(name, steps, lr, shapes)["w0"].flatten() - start
        shares = {}
        for policy in ("bf16_sr", "bf16_master24", "bf16_pure"):
            model, optimizer = build(name, policy, "single", lr, shapes=shapes)
            end = run(model, optimizer, steps)
            moved = full_precision(end["w0"], end.get("w0:hidden")) - start
            shares[policy] = float(moved @ due / (due @ due))
        assert abs(shares["bf16_sr"] - 1) < 0.05 and abs(shares["bf16_master24"] - 1) < 0.02, (name, shares)
        assert shares["bf16_pure"] < 0.5, (name, shares)


@on_ranks("single")
def test_the_arithmetic_is_the_optimizers_own():
    """With fp32 weights nothing is rounded. `state_dtype` gives the policy an update rule all the same."""
    start = Given().state_dict()
    for name in OPTIMIZERS:
        with small_chunks():
            got = run(*build(name, "fp32", "single", state_dtype="float32"), range(7))
        expected = run_plain(name, range(7))
        moves = [{key: w[key].flatten() - start[key].flatten() for key in start} for w in (got, expected)]
        assert distance(*moves) < (1e-12 if name in PER_TENSOR else 1e-4), name


CASES = [
    *((name, "bf16_master24", {}) for name in PER_TENSOR),
    ("Muon", "fp32", {}),
    ("Adafactor", "bf16_pure", {}),
    ("Adagrad", "bf16_master24", {}),
    *((name, "fp32", {"reproducible": True}) for name in ELEMENTWISE),
    *((name, "fp32", {"reproducible": True, "options": {"fused": True}}) for name in ("AdamW", "Adagrad")),
    ("NAdam", "bf16_sr", {"options": {"foreach": True}}),
    ("AdamW", "bf16_pure", {"reproducible": True, "reduce_dtype": "float32", "options": {"fused": True}}),
]


def run_cases(backend, mesh_shape, cases):
    mesh = mesh_shape and init_device_mesh(DEVICE.type, mesh_shape)
    with small_chunks():
        return [
            run(*build(name, policy, backend, mesh=mesh, **more), range(3)) for name, policy, more in cases
        ]


@pytest.mark.slow
def test_equal_gradients_give_equal_bits_on_every_layout(ranks):
    expected = ranks(1)(run_cases, "single", None, CASES)[0]
    for backend, size in [("fsdp1", 3), ("fsdp2", 2)]:
        for case, got, wanted in zip(
            CASES, ranks(size)(run_cases, backend, None, CASES)[0], expected, strict=True
        ):
            assert got.keys() == wanted.keys() and all(torch.equal(got[k], wanted[k]) for k in got), (
                backend,
                case,
            )
    some = [0, 3]  # Muon, which needs no description of its state, and the one that needs the most
    for backend, size, mesh in [
        ("ddp", 3, None),
        ("fsdp2", 3, None),
        ("fsdp1", 4, (2, 2)),
        ("fsdp2", 4, (2, 2)),
    ]:
        results = ranks(size)(run_cases, backend, mesh, [CASES[index] for index in some])[0]
        for index, got in zip(some, results, strict=True):
            assert_identical(got, expected[index])


def muon_and_adamw(policy, backend, seed=0, other=optim.AdamW, **overrides):
    def make(model):
        matrices = [p for p in model.parameters() if p.ndim == 2]
        rest = [p for p in model.parameters() if p.ndim != 2]
        return [optim.Muon(matrices, 0.02), other(rest, 1e-2, foreach=False)]

    model = SMALL.build(seed)
    inner = None if backend == "fsdp2" else make(model)
    model = pw.wrap_model(model, pw.load_policy(policy, clip=NO_CLIP, **overrides), backend)
    return model, pw.wrap_optimizer(inner or make(model), model)


@on_ranks(("all", 2), policy=["bf16_sr"])
def test_muon_trains_alike_on_every_backend_and_resumes_on_the_next(policy, tmp_path):
    ends = []
    for backend, next_backend in zip(DISTRIBUTED, (*DISTRIBUTED[1:], "ddp"), strict=True):
        first, resumed = muon_and_adamw(policy, backend), muon_and_adamw(policy, next_backend, seed=1)
        train(SMALL, *first, range(3))
        pw.save_checkpoint(tmp_path / backend, *first)
        pw.load_checkpoint(tmp_path / backend, *resumed)
        for each in (first, resumed):
            train(SMALL, *each, range(3, 5))
            ends.append(snapshot(*each))
            assert_identical(ends[-1], ends[0])
    assert distance(pw.full_state_dict(first[0]), SMALL.build().state_dict()) > 0.05


@on_ranks(*DISTRIBUTED, (pw.BackendConfig("fsdp1", "zero2"), 2))
def test_updating_in_backward_changes_no_bit(backend):
    ends = []
    for early in (False, True):
        model, optimizer = muon_and_adamw(
            "bf16_master24", backend, other=optim.NAdam, update_in_backward=early
        )
        train(SMALL, model, optimizer, range(3))
        ends.append(snapshot(model, optimizer))
    assert_identical(*ends)


def save_all(backend, folder, shapes, names):
    ends = []
    for name in names:
        model, optimizer = build(name, "bf16_sr", backend, shapes=shapes)
        run(model, optimizer, range(2))
        pw.save_checkpoint(folder / name, model, optimizer)
        twin, other = build(name, "bf16_sr", backend, shapes=shapes)
        twin.load_state_dict(model.state_dict())
        other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        ends.append(run(model, optimizer, range(2, 4)))
        assert_identical(run(twin, other, range(2, 4)), ends[-1])
    return ends


def load_all(backend, folder, shapes, names, ends):
    for name, end in zip(names, ends, strict=True):
        model, optimizer = build(name, "bf16_sr", backend, shapes=shapes)
        pw.load_checkpoint(folder / name, model, optimizer)
        assert_identical(run(model, optimizer, range(2, 4)), end)


@pytest.mark.parametrize(
    ("saver", "loader", "shapes", "names"),
    [
        (("fsdp1", 2), ("fsdp2", 3), ((6,), (6, 3)), ["transformers", "NAdam", "Adagrad"]),
        (("fsdp2", 2), ("fsdp1", 3), Given.SHAPES, ["Adafactor", "Whitened", "ASGD", "RMSprop"]),
    ],
    ids=["fsdp1", "fsdp2"],
)
def test_state_survives_a_state_dict_and_a_move(ranks, tmp_path, saver, loader, shapes, names):
    ends = ranks(saver[1])(save_all, saver[0], tmp_path, shapes, names)[0]
    ranks(loader[1])(load_all, loader[0], tmp_path, shapes, names, ends)


FIXTURE = Path(__file__).parents[1] / "checkpoint" / "format2"


@on_ranks("fsdp1", "fsdp2")
def test_state_that_torchs_own_step_made_still_loads(backend):
    """Two ranks wrote Muon's on fsdp2 and Adafactor's on ddp. The fixtures must never be written again."""
    expected = load_file(FIXTURE / "optimizers.safetensors")
    for name in ("Muon", "Adafactor"):
        model = nn.Sequential(nn.Linear(3, 5, bias=False), nn.Linear(5, 2, bias=False))
        model = pw.wrap_model(model, "fp32", backend)
        inner = getattr(optim, name)([{"params": []}])
        inner.param_groups[0]["params"] += model.parameters()
        optimizer, folder = pw.wrap_optimizer(inner, model), name.lower()
        pw.load_checkpoint(FIXTURE / folder, model, optimizer)
        got = {f"{folder}/{key}": value for key, value in snapshot(model, optimizer).items()}
        assert_identical(got, {key: value for key, value in expected.items() if key.startswith(folder)})
        assert not torch.equal(run(model, optimizer, [0])["0.weight"], got[f"{folder}/0.weight"])


@on_ranks("ddp")
def test_rank_0s_state_dict_is_all_of_ddps_state(backend):
    model, optimizer = build("Muon", "fp32", backend)
    run(model, optimizer, range(2))
    twin, other = build("Muon", "fp32", backend)
    twin.load_state_dict(model.state_dict())
    other.load_state_dict(gathered(optimizer.state_dict())[0])
    assert_identical(run(twin, other, [2]), run(model, optimizer, [2]))


@on_ranks(*DISTRIBUTED)
def test_each_matrix_is_stepped_once_and_the_ranks_share_the_work(backend):
    shapes = [(8, 12), (12, 8), (6, 16), (16, 6)]
    model, optimizer = build("Whitened", "bf16_sr", backend, shapes=shapes)
    run(model, optimizer, [0])
    seen = gathered([shape for shape in optimizer.optimizers[0].seen if len(shape) == 2])
    assert sorted(seen[0] + seen[1]) == sorted(shapes) and len(seen[0]) == 2

    model, optimizer = build("Muon", "bf16_sr", backend, shapes=shapes)
    run(model, optimizer, [0])
    for limit, rounds in [(1000, 1), (100, 2)]:
        give_gradients(model, 1)
        with (
            mock.patch.multiple(whole_tensor, CPU_ROUND=limit, ACCELERATOR_ROUND=limit),
            collectives() as seen,
        ):
            optimizer.step()
        assert len(seen) == 1 + 2 * rounds  # the norm's, and for each round two


@on_ranks("single")
def test_an_elementwise_optimizer_sees_a_bounded_piece():
    sizes = []

    class Watched(Lion):
        def step(self):
            sizes.append([(p.numel(), p.dtype) for group in self.param_groups for p in group["params"]])
            super().step()

    model = pw.wrap_model(Given(), "bf16_sr")
    with small_chunks():
        run(model, pw.wrap_optimizer(Watched(model.parameters(), 1e-2), model), [0])
    assert max(sum(size for size, _ in call) for call in sizes) == 64
    assert {dtype for call in sizes for _, dtype in call} == {torch.float32}


@on_ranks(("fsdp1", 3), "ddp")
def test_a_tensor_without_a_gradient_stays_as_it_is(backend):
    for name in ("Muon", "Adafactor", "Adamax"):
        model, optimizer = build(name, "bf16_sr", backend)
        for step in range(4):
            before = snapshot(model, optimizer)
            give_gradients(model, step)
            if is_dropped := step != 2:
                model.w0.grad = None
            optimizer.step()
            after = snapshot(model, optimizer)
            assert same(before, after, "w0") == is_dropped and not same(before, after, "w5")


def same(first, second, name):
    keys = {key for key in (*first, *second) if key.partition(":")[0] == name}
    return all(key in first and key in second and torch.equal(first[key], second[key]) for key in keys)


METHODS = [
    ("AdamW", "bf16_sr", {}),
    ("AdamW", "fp32", {"fused": True}),
    ("NAdam", "fp32", {"foreach": True}),
    ("SGD", "bf16_pure", {}),
    ("ASGD", "bf16_master24", {}),
    ("Muon", "bf16_master24", {}),
    ("Adafactor", "fp32", {}),
    ("Whitened", "bf16_sr", {}),
]


@on_ranks("fsdp1", "fsdp2")
def test_shards_may_be_updated_apart_and_behind_gates(backend):
    """Halving by a gate is halving by a factor. A NaN gate, once taken back, is a step without that tensor."""
    for name, policy, options in METHODS:
        together, apart = (build(name, policy, backend, options=options) for _ in range(2))
        for count in (1, 2, 3):
            give_gradients(together[0], count)
            give_gradients(apart[0], count)
            (whole,), (pieces,) = (optimizer._keeper.current().steppers for _, optimizer in (together, apart))
            skipped = {1: "w0", 2: "w5", 3: "w0"}[count]
            with torch.no_grad():
                whole.step(Batch({shard: 0.25 for shard in whole.groups if shard.name != skipped}), count)
                for shard in reversed(pieces.groups):
                    gates = torch.tensor([torch.nan if shard.name == skipped else 0.5], device=DEVICE)
                    pieces.update(Batch({shard: 0.5}, gates), count)
            pieces.take_back([shard for shard in pieces.groups if shard.name == skipped])
            assert_identical(snapshot(*apart), snapshot(*together))


@on_ranks("single")
def test_step_hooks_fire_once_around_the_update(backend):
    for name, policy, options in METHODS:
        model, optimizer = build(name, policy, backend, lr=0.1, options=options)
        inner, seen = optimizer.optimizers[0], []
        weight = runtime_of(model).shards()[0].local

        def note(label, inner=inner, seen=seen, weight=weight):
            return lambda hooked, *_: seen.append((label, weight.clone())) if hooked is inner else None

        inner.register_step_pre_hook(note("before"))
        inner.register_step_post_hook(note("after"))
        start = weight.clone()
        with register_optimizer_step_post_hook(note("global")), small_chunks():
            run(model, optimizer, [0])
        assert [label for label, _ in seen] == ["before", "after", "global"]
        assert (
            torch.equal(seen[0][1], start)
            and torch.equal(seen[1][1], weight)
            and not torch.equal(weight, start)
        )


@on_ranks("single", name=["RMSprop", "Muon"])
def test_a_scheduler_and_clipping_reach_the_stand_ins(name):
    model, optimizer = build(name, "fp32", "single", state_dtype="float32", clip={"max_norm": 1.0})
    plain = Given().to(DEVICE)
    reference = OPTIMIZERS[name](list(plain.parameters()), 1e-2)
    schedules = [optim.lr_scheduler.OneCycleLR(o, 0.05, 4) for o in (optimizer.optimizers[0], reference)]
    for step in range(3):
        give_gradients(model, step)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            theirs.grad = ours.grad.clone()
        nn.utils.clip_grad_norm_(reference.param_groups[0]["params"], 1.0)
        for each in (optimizer, reference, *schedules):
            each.step()
    assert distance(dict(model.named_parameters()), dict(plain.named_parameters())) < 1e-4


@on_ranks("single")
def test_state_is_held_as_the_policy_says_and_can_be_counted_beforehand():
    for name in OPTIMIZERS:
        for policy, state_dtype in [("bf16_sr", "float32"), ("fp32", "bfloat16")]:
            model, optimizer = build(name, policy, "single", state_dtype=state_dtype)
            shard = runtime_of(model).shards()[0]
            counted = state_bytes(optimizer, shard.plan)
            held = {k: v for k, v in run(model, optimizer, [0]).items() if k.startswith("w0:") and len(v) > 1}
            assert counted == sum(value.nbytes for value in held.values()), name
            dtypes = {value.dtype for value in held.values() if len(value) == shard.plan.numel}
            assert name == "RMSprop" or dtypes <= {shard.plan.state_dtype}


@on_ranks("single")
def test_centred_rmsprop_survives_a_steady_gradient():
    model = pw.wrap_model(nn.Linear(64, 8, bias=False), "bf16_sr")
    optimizer = pw.wrap_optimizer(optim.RMSprop(model.parameters(), 1e-5, alpha=0.9, centered=True), model)
    for _ in range(70):
        model.weight.grad = torch.linspace(0.01, 0.04, 512, device=DEVICE).view(8, 64).bfloat16()
        optimizer.step()
    assert model.weight.isfinite().all()


@on_ranks("fsdp1")
def test_what_is_refused(backend):
    import torchao.optim

    class Shared(Lion):
        def step(self):
            self.param_groups[0]["step"] = self.param_groups[0].get("step", 0) + 1
            super().step()

    class SharedWhole(Shared):
        elementwise, per_tensor = False, True

    for policy, cls, message in [
        ("bf16_8bit", optim.Adamax, "int8.*Adamax.*state_dtype: bfloat16"),
        ("bf16_lean", optim.Adafactor, "int8.*Adafactor.*state_dtype: bfloat16"),
        ("fp32", optim.SparseAdam, "dense"),
        ("bf16_sr", torchao.optim.AdamW8bit, "torchao.*bf16_8bit"),
        ("bf16_sr", Shared, r"Shared.step\(\) changed step"),
        ("bf16_sr", SharedWhole, r"SharedWhole.step\(\) changed step"),
    ]:
        model = pw.wrap_model(Given([(4, 4)]), policy, backend)
        before = pw.full_state_dict(model)
        with pytest.raises(pw.PolicyError, match=message):
            run(model, pw.wrap_optimizer(cls(model.parameters(), 0.1), model), [0])
        assert_identical(pw.full_state_dict(model), before)

    model = pw.wrap_model(Given(), "fp32", backend)
    give_gradients(model, 0)
    with pytest.raises(pw.PolicyError, match="flat pieces.*wrap_optimizer"):
        optim.Adafactor(model.parameters()).step()


@on_ranks("fsdp2")
def test_the_model_can_be_freed(backend):
    model, optimizer = build("Muon", "bf16_sr", backend)
    run(model, optimizer, [0])
    runtime = weakref.ref(runtime_of(model))
    del model, optimizer
    gc.collect()
    assert runtime() is None
