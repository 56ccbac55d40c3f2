"""`compare` finds where a fault was planted, and takes rounding for what it is."""

import functools
import json
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from torch import nn

import precisionwrap as pw
from precisionwrap.diagnostics import trace
from precisionwrap.diagnostics.compare import Comparison, compare
from precisionwrap.diagnostics.run import DoctorError
from tests.diagnostics import rank_cases
from tests.diagnostics.harness import stored_trace, watch
from tests.diagnostics.loops import Net, adamw, cross_entropy, train
from tests.helpers import DEVICE

FIXTURE = Path(__file__).parent / "trace_v1.json"


@pytest.fixture
def compared(tmp_path: Path) -> Callable[..., Comparison]:
    def run(*scripts: Callable[[], object]) -> Comparison:
        for index, script in enumerate(scripts):
            watch(script, tmp_path / str(index))
        return compare(stored_trace(tmp_path / "0"), stored_trace(tmp_path / "1"))

    return run


def where(result: Comparison) -> tuple[int, str, str]:
    assert result.parting is not None and not result.same, result.verdict
    return result.parting.step, result.parting.kind, result.parting.name


FAULTS = {
    "gradient": ("layers.1.fc.weight", lambda fc, groups: fc.weight.register_hook(lambda grad: grad * 1.5)),
    "output": (
        "layers.1.fc",
        lambda fc, groups: fc.register_forward_hook(lambda module, args, out: out * 1.5),
    ),
    "weight": ("layers.1.fc.weight", lambda fc, groups: fc.weight.data.mul_(1.1)),
    "update": ("layers.1.fc.weight", lambda fc, groups: groups[1].update(lr=5e-3)),
}


def faulty(kind: str | None, autocast: torch.dtype | None) -> None:
    model = Net()
    fc = model.layers[1].fc
    rest = [param for param in model.parameters() if param is not fc.weight]
    optimizer = torch.optim.AdamW([{"params": rest}, {"params": [fc.weight]}])

    def plant(step: int) -> None:
        if kind and step == 5:
            FAULTS[kind][1](fc, optimizer.param_groups)

    train(model, optimizer, autocast=autocast, before_forward=plant)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["against fp32", "through bf16 noise"])
@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_in_one_layer_at_step_5(kind: str, autocast: torch.dtype | None, compared: Callable) -> None:
    result = compared(lambda: faulty(None, None), lambda: faulty(kind, autocast))
    assert where(result) == (5, kind, FAULTS[kind][0])
    assert not result.other_weights and result.other_data is None


def test_a_fault_across_backends(two_ranks: Callable) -> None:
    result = compare(stored_trace(two_ranks("fp32_master ddp")), stored_trace(two_ranks("fault at step 5")))
    assert where(result) == (5, "gradient", "layers.1.fc.weight")


def test_the_bad_kernel_of_the_third_report(two_ranks: Callable) -> None:
    a, b = (stored_trace(two_ranks(f"other_device.py{flag}")) for flag in ("", " --bad-kernel"))
    assert where(compare(a, b)) == (5, "gradient", "layers.2.qkv.b.weight")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("a", "b"),
    [
        *(
            (f"{policy} ddp", f"{policy} {other}")
            for policy in rank_cases.POLICIES
            for other in ("fsdp1", "fsdp2")
        ),
        *(("plain ddp", other) for other in list(rank_cases.PLAIN)[1:]),
        ("fp32_master ddp", "bf16_sr fsdp2"),
        ("fp32_master fsdp1", "fp16_master fsdp2"),
        ("other_device.py", "other_device_ported.py"),
    ],
)
def test_backends_and_sound_policies_are_the_same(a: str, b: str, two_ranks: Callable) -> None:
    result = compare(stored_trace(two_ranks(a)), stored_trace(two_ranks(b)))
    assert result.same and result.data_seen and len(result.pair.tensors) >= 8, result.verdict


def under(policy: str) -> None:
    model = pw.wrap_model(Net().bfloat16(), policy, "single")
    train(model, pw.wrap_optimizer(adamw(model, 6e-7), model))


@pytest.mark.filterwarnings("ignore::precisionwrap.errors.PrecisionWarning")
@pytest.mark.parametrize("policy", ["bf16_pure", "bf16_sr", "bf16_master24", "bf16_autocast", "fp32"])
def test_rounding_explains_noise_but_not_lost_updates(policy: str, compared: Callable) -> None:
    result = compared(lambda: under("fp32_master"), lambda: under(policy))
    if policy == "bf16_pure":
        assert where(result)[:2] == (1, "update")
        assert "lost-updates" in dict(result.facts())["Found only in B"]
    else:
        assert result.same, result.verdict


def test_other_weights_are_told_from_other_data(compared: Callable, tmp_path: Path) -> None:
    result = compared(lambda: train(Net()), lambda: train(Net(seed=1)))
    assert "stem.weight" in result.other_weights and result.other_data is None
    watch(lambda: train(Net(), data_seed=1), tmp_path / "data")
    result = compare(result.pair.a, stored_trace(tmp_path / "data"))
    assert not result.other_weights and result.other_data == 1 and not result.same


def on_tokens(micro_batches: int, swap_at: int | None = None) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50)).to(DEVICE)
    optimizer = adamw(model)
    for step, tokens in enumerate(torch.randint(50, (4, 8, 6)).to(DEVICE), 1):
        if step == swap_at:
            tokens[[0, 1], 0] = tokens[[1, 0], 0]
        for part in tokens.chunk(micro_batches):
            (cross_entropy(model(part).flatten(0, 1), part.flatten()) / micro_batches).backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_batch_is_the_same_however_it_is_split(compared: Callable) -> None:
    result = compared(lambda: on_tokens(1), lambda: on_tokens(4))
    assert result.same and result.data_seen


def test_two_tokens_swapped_between_rows_are_other_data(compared: Callable) -> None:
    assert compared(lambda: on_tokens(1), lambda: on_tokens(1, swap_at=3)).other_data == 3


def test_one_factor_in_all_gradients_is_a_note(compared: Callable) -> None:
    scaled = functools.partial(
        train, loss_of=lambda output, target: 8 * cross_entropy(output, target), steps=6
    )
    result = compared(lambda: train(Net()), lambda: scaled(Net()))
    assert result.same and "8 times A's" in result.notes()[1] and "B 6" in result.notes()[0]


def test_an_overflow_parts_the_runs_only_if_one_has_it(compared: Callable) -> None:
    def scaled(scale: float) -> None:
        train(Net(), autocast=torch.float16, scaler=torch.amp.GradScaler(DEVICE.type, init_scale=scale))

    result = compared(lambda: scaled(2.0**22), lambda: scaled(1024))
    assert where(result)[:2] == (1, "gradient") and "inf or NaN in only one" in result.verdict
    assert compare(result.pair.a, result.pair.a).same


def test_runs_of_different_models(compared: Callable, tmp_path: Path) -> None:
    result = compared(lambda: train(Net()), lambda: train(Net(layers=4)))
    assert "layers.3.fc.weight" in result.unmatched and not result.same
    watch(lambda: on_tokens(1), tmp_path / "tokens")
    with pytest.raises(DoctorError, match="share no tensor"):
        compare(result.pair.a, stored_trace(tmp_path / "tokens"))


def fixed_run() -> None:
    """What `trace_v1.json` recorded. It uses no generator, since torch's may change."""
    model = nn.Sequential(nn.Embedding(20, 9), nn.Linear(9, 2)).to(DEVICE)
    for param in model.parameters():
        param.data = torch.arange(param.numel(), device=DEVICE).sin().view_as(param)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(2):
        model(torch.arange(step, step + 18, device=DEVICE).view(3, 6)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_trace_of_version_1_still_opens_and_matches_a_new_run(tmp_path: Path) -> None:
    watch(fixed_run, tmp_path)
    result = compare(trace.load(FIXTURE), stored_trace(tmp_path))
    assert result.same and result.data_seen and result.pair.steps == 2, result.verdict
    assert result.distances[1].names == ["0", "1"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: "[]", "not a trace"),
        (lambda text: text.replace("float32", "float31"), "damaged"),
        (lambda text: json.dumps({**json.loads(text), "loss": ""}), "damaged"),
        (lambda text: json.dumps({**json.loads(text), "version": 2}), "version 2.*Upgrade"),
        (lambda text: text.replace("[20, 9]", "[2, 9]"), "damaged"),
    ],
)
def test_a_trace_that_cannot_be_read_says_why(damage: Callable, message: str, tmp_path: Path) -> None:
    (tmp_path / trace.FILE).write_text(damage(FIXTURE.read_text()))
    with pytest.raises(DoctorError, match=message):
        trace.load(tmp_path)
