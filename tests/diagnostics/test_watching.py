"""The doctor sees what training does, in every shape of loop, and stays out of its way."""

import functools
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from precisionwrap.backends.observe import LocalRange, matmul_dtype
from precisionwrap.diagnostics import formats
from precisionwrap.diagnostics.launch import report
from precisionwrap.diagnostics.rendezvous import OVERTIME
from precisionwrap.diagnostics.run import Run
from precisionwrap.diagnostics.watch import sampling
from precisionwrap.diagnostics.watch.watcher import Watcher
from tests.diagnostics.cases import adversarial
from tests.diagnostics.harness import STEPS, bits, findings, read, watch, watch_and_check_bits
from tests.diagnostics.loops import WIDTH, Net, adamw, batches, cross_entropy, train
from tests.helpers import DEVICE


def test_loss_and_norm_are_the_scripts_own_without_scale_or_clip(tmp_path: Path) -> None:
    model, losses, norms = Net(), [], []
    optimizer, scaler = adamw(model), torch.amp.GradScaler(DEVICE.type, init_scale=512)

    def loss_of(output: Tensor, target: Tensor) -> Tensor:
        losses.append((loss := cross_entropy(output, target)).item())
        return loss

    def clip(step: int) -> None:
        scaler.unscale_(optimizer)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01).item())

    watch(
        lambda: train(model, optimizer, scaler=scaler, micro_batches=2, loss_of=loss_of, before_step=clip),
        tmp_path,
    )
    assert read(tmp_path).loss == pytest.approx(np.reshape(losses, (STEPS, 2)).mean(1), rel=1e-5)
    assert read(tmp_path).grad_norm == pytest.approx(norms, rel=1e-5)


def test_compiled_code_keeps_its_one_graph(tmp_path: Path) -> None:
    graphs = []

    def backend(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> object:
        graphs.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    def compiled() -> nn.Module:
        torch.compiler.reset()
        model = Net().bfloat16()
        return train(torch.compile(model, backend=backend, fullgraph=True), adamw(model, 6e-7))

    with Watcher(tmp_path, STEPS):
        watched = bits(compiled())
    assert watched == bits(compiled())
    assert len(graphs) == 2 and graphs[0] == graphs[1]
    assert "layers.0.fc.weight" in findings(tmp_path)["lost-updates"].tensors


SAVE_NORMS = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.linalg_vector_norm.default]
)


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": SAVE_NORMS}],
    ids=["reentrant", "plain", "selective"],
)
def test_activation_checkpointing(options: dict, tmp_path: Path) -> None:
    def checkpointed() -> nn.Module:
        model = Net()
        for layer in model.layers:
            # A norm of the script's own: selective checkpointing would hand it one of the doctor's.
            body = lambda x, forward=layer.forward: forward(x) / torch.linalg.vector_norm(x)  # noqa: E731
            layer.forward = functools.partial(checkpoint, body, **options)
        return train(model)

    watch_and_check_bits(checkpointed, tmp_path)
    assert findings(tmp_path) == {}
    assert {record.backwards for record in read(tmp_path).records} == {1}


@pytest.mark.parametrize("make", [torch.optim.AdamW, functools.partial(torch.optim.LBFGS, max_iter=3)])
def test_gradients_that_a_closure_makes_inside_the_step(make: type, tmp_path: Path) -> None:
    def with_closure() -> nn.Module:
        model, data = Net(), batches()
        optimizer = make(model.parameters(), lr=0.01)

        def closure(x: Tensor, y: Tensor) -> Tensor:
            optimizer.zero_grad()
            (loss := cross_entropy(model(x), y)).backward()
            return loss

        for _ in range(3):
            optimizer.step(functools.partial(closure, *next(data)))
        return model

    watch_and_check_bits(with_closure, tmp_path)
    assert read(tmp_path).steps == 3 and (read(tmp_path).grad_norm > 0).all()
    assert findings(tmp_path) == {}


def test_two_models_that_take_turns_and_a_teacher(tmp_path: Path) -> None:
    def in_turns() -> None:
        maker, judge, teacher = nn.Linear(WIDTH, WIDTH, device=DEVICE), Net(), Net(layers=5)
        optimizers, data = [adamw(judge), adamw(maker)], batches()
        for _ in range(3):
            for turn, optimizer in enumerate(optimizers):
                x, _ = next(data)
                with torch.no_grad():
                    target = teacher(x).argmax(1)
                with torch.set_grad_enabled(turn == 1):
                    x = maker(x)
                optimizer.zero_grad()
                cross_entropy(judge(x), target).backward()
                optimizer.step()

    watch(in_turns, tmp_path)
    run = read(tmp_path)
    assert run.steps == 3 and len(run.tensors) == 18 and run.tensors["Linear#2.weight"].held
    assert findings(tmp_path) == {}


@pytest.mark.parametrize(("every", "last"), [(2, 4), (25, 25), (None, 3 + OVERTIME + 1)])
def test_the_script_runs_on_only_while_an_optimizer_has_yet_to_step(
    every: int | None, last: int, tmp_path: Path
) -> None:
    watcher = Watcher(tmp_path, 3, enough=sys.exit)
    with pytest.raises(SystemExit), watcher:
        adversarial(every, steps=1000)
    assert max(watcher.taken.values()) == last and read(tmp_path).steps == 3


def test_underflow_in_compiled_code_shows_in_the_weights_gradients(tmp_path: Path) -> None:
    def faint() -> None:
        model = torch.compile(Net().half(), backend="eager")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        train(model, optimizer, loss_of=lambda output, target: cross_entropy(output, target) * 1e-5)

    with Watcher(tmp_path, STEPS):
        faint()
    assert "layers.1.fc.weight" in findings(tmp_path)["underflow"].tensors


@pytest.mark.parametrize(("dtype", "found"), [(torch.bfloat16, True), (torch.float32, False)])
def test_a_compiled_loss_shows_the_dtype_of_its_value(
    dtype: torch.dtype, found: bool, tmp_path: Path
) -> None:
    loss_and_logits = torch.compile(lambda x: (x.to(dtype).square().mean(), x * 2), backend="aot_eager")
    with Watcher(tmp_path, STEPS):
        train(Net().bfloat16(), loss_of=lambda output, target: loss_and_logits(output)[0].float(), steps=2)
    assert ("low-precision-loss" in findings(tmp_path)) == found


@pytest.mark.parametrize(
    ("device", "layer", "matmul", "expected"),
    [
        ("cuda", nn.Linear(1, 1), "ieee", torch.float32),
        ("cuda", nn.Linear(1, 1), "tf32", torch.float16),
        ("cuda", nn.Conv2d(1, 1, 1), "ieee", torch.float16),
        ("cuda", nn.LSTM(1, 1), "ieee", torch.float16),
        ("cpu", nn.Conv2d(1, 1, 1), "tf32", torch.float32),
    ],
)
def test_tf32_counts_only_in_layers_that_use_it(
    device: str, layer: nn.Module, matmul: str, expected: torch.dtype
) -> None:
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"  # torch's default
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, matmul
    try:
        assert matmul_dtype(torch.device(device), [layer]) == expected
    finally:
        settings.fp32_precision = before


def test_unusual_tensors(tmp_path: Path) -> None:
    class Odd(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.table = nn.Embedding(10, 4, sparse=True)
            self.conv = nn.Conv2d(4, 4, 1, dtype=torch.float64).to(memory_format=torch.channels_last)
            self.gain, self.unused, self.empty = (nn.Parameter(torch.ones(shape)) for shape in ((), 3, 0))
            self.phase = nn.Parameter(torch.ones(2, dtype=torch.complex64))

        def forward(self, x: Tensor) -> Tensor:
            rows = self.table((x[:, 0] > 0).long()).double()
            return self.conv(rows[..., None, None]).flatten(1) * self.gain * self.phase.abs().sum()

    def odd() -> nn.Module:
        torch.manual_seed(0)
        model = Odd().to(DEVICE)
        return train(
            model, torch.optim.SGD(model.parameters(), lr=0.01), loss_of=lambda out, y: out.square().mean()
        )

    watch(odd, tmp_path)
    assert set(read(tmp_path).tensors) == {"gain", "unused", "table.weight", "conv.weight", "conv.bias"}
    assert findings(tmp_path) == {}


def test_a_mask_of_minus_infinity_is_not_blamed(tmp_path: Path) -> None:
    class Masked(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.softmax = nn.Softmax(-1)

        def forward(self, x: Tensor) -> Tensor:
            return self.softmax(x.masked_fill(x < x.mean(-1, keepdim=True), -torch.inf))

    model = Net()
    model.layers[0].act = Masked()
    model.layers[2].fc.bias.data[0] = torch.nan
    watch(lambda: train(model), tmp_path)
    assert findings(tmp_path)["non-finite"].tensors == ["layers.2.fc"]


def test_a_script_that_gives_up_on_a_nan_before_its_first_step(tmp_path: Path) -> None:
    def give_up(output: Tensor, target: Tensor) -> Tensor:
        raise FloatingPointError("the loss is NaN")

    model = Net()
    model.layers[1].fc.bias.data[0] = torch.inf
    with pytest.raises(FloatingPointError):
        watch(lambda: train(model, loss_of=give_up), tmp_path)
    assert findings(tmp_path)["non-finite"].tensors == ["layers.1.fc"]
    assert report(read(tmp_path), tmp_path, "train.py", False, []) == 1
    assert "forward of layers.1.fc" in (tmp_path / "report.html").read_text()


def test_an_error_of_the_doctors_is_logged_and_the_script_trains_on(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(sampling, "norm", lambda tensor: 1 / 0)
    watch_and_check_bits(lambda: train(Net()), tmp_path)
    [failure] = Run.read(tmp_path).failures
    assert "ZeroDivisionError" in failure.traceback


def test_leaving_puts_torch_back(tmp_path: Path) -> None:
    def patched() -> list[object]:
        return [torch.autograd.backward, dist.all_gather, dist.all_reduce, torch.amp.GradScaler.step]

    before = patched()
    assert all(new is not old for new, old in zip(watch(patched, tmp_path), before, strict=True))
    assert patched() == before


def test_the_log_does_not_grow_with_the_weights(tmp_path: Path) -> None:
    sizes = []
    for width in (128, 2048):
        model = nn.Sequential(nn.Linear(WIDTH, width), nn.Linear(width, width)).to(DEVICE)
        watch(functools.partial(train, model, steps=2), tmp_path / str(width))
        sizes += [path.stat().st_size for path in (tmp_path / str(width)).iterdir()]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.02)


@pytest.mark.parametrize(
    ("offset", "size"), [((0, 0), (37, 50)), ((20, 0), (17, 50)), ((5, 25), (9, 25)), ((37, 0), (0, 50))]
)
def test_a_piece_samples_the_same_elements_as_the_whole(offset: tuple, size: tuple) -> None:
    whole = torch.arange(37 * 50).view(37, 50)
    local = whole[offset[0] : offset[0] + size[0], offset[1] : offset[1] + size[1]]
    slots, index = sampling.locate(LocalRange(local, (37, 50), offset, size))
    wanted = sampling.positions(whole.numel())
    assert local.take(index).tolist() == wanted[slots].tolist() == [i for i in wanted if i in local]


@pytest.mark.parametrize("dtype", formats.HALVES)
def test_rounding_by_name_is_torchs(dtype: str) -> None:
    values = torch.randn(4096) * 10.0 ** torch.randint(-9, 4, (4096,))
    expected = values.to(getattr(torch, dtype)).double().numpy()
    assert np.array_equal(formats.rounded(values.double().numpy(), dtype), expected)
