"""Any sequence of what training loops do ends with plain torch's weights, on every rank."""

import contextlib
import copy
import math
import warnings
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import precisionwrap as pw
from tests.helpers import DEVICE, distance, gathered, rank, world_size

OPTIMIZERS = {
    "SGD": lambda params: torch.optim.SGD(params, lr=0.2, momentum=0.5, weight_decay=0.05),
    # With this eps, a step shows how far its gradient was clipped, and rounding errors are not blown up.
    "AdamW": lambda params: torch.optim.AdamW(params, lr=0.05, eps=0.1, weight_decay=0.5),
}
POLICIES = {
    "plain": {},
    "scaled": {"loss_scale": 256.0},
    "rule": {"state_dtype": "float32"},
    "cast": {"param_dtype": "float32", "compute_dtype": "float16", "accumulate_dtype": "float32"},
    "held_aside": {"reduce_dtype": "float16"},
}
EXACT = ("plain", "scaled", "rule")  # the others round to fp16 somewhere


class Planted(Exception):
    pass


class RaiseInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        raise Planted


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 7), nn.Linear(7, 6)
        self.branch_norm, self.branch = nn.LayerNorm(6), nn.Linear(6, 7)

    def forward(self, x, branches, fail):
        hidden = self.up(self.norm(x)).tanh()
        if branches:
            hidden = hidden + self.branch(self.branch_norm(x))
        if fail == "forward":
            raise Planted
        return x + self.down(RaiseInBackward.apply(hidden) if fail == "backward" else hidden)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks = nn.Linear(3, 6), nn.ModuleList([Block(), Block()])
        self.heads = nn.ModuleDict({"usual": nn.Linear(6, 1), "rare": nn.Linear(6, 1)})

    def forward(self, x, head="usual", fail=None, fail_in=None):
        x = self.first(x)
        for index, block in enumerate(self.blocks):
            x = block(x, head == "rare", fail if index == fail_in else None)
        return (self.heads[head](x).float() - 1).square().mean()


def batch(seed, on_rank):
    return torch.randn(4, 3, generator=torch.Generator().manual_seed(2 * seed + on_rank)).to(DEVICE)


class Reference:
    """Plain torch on every rank's batches. It skips a step that is not finite, as GradScaler does.

    Its one clip of its own is the one that `auto` stands for: at 1.0, under AdamW, until the loop clips.
    """

    def __init__(self, model):
        self.model, self.loop_clips = model.to(DEVICE), False

    def loss(self, seed, heads):
        ranks = range(world_size())
        return sum(self.model(batch(seed, other), heads[other]) for other in ranks) / world_size()

    def backward(self, loss):
        loss.backward(retain_graph=True)

    def is_finite(self):
        return all(p.grad.isfinite().all() for p in self.model.parameters() if p.grad is not None)

    def step(self):
        if not self.is_finite():
            return
        if isinstance(self.optimizer, torch.optim.AdamW) and not self.loop_clips:
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()


@dataclass
class Pending:
    ours: torch.Tensor
    theirs: torch.Tensor
    backwards_before: int


class Loop:
    """Each public method is one thing that loops do, done to the wrapped model and to the reference."""

    def __init__(self, backend, policy, optimizer, first_block_trains):
        torch.manual_seed(0)
        self.original, self.policy = Net(), policy
        self.original.blocks[0].requires_grad_(first_block_trains)
        self.reference = Reference(copy.deepcopy(self.original))
        options = {"max_skipped_steps": 99, "may_train": ["blocks.0"], **POLICIES[policy]}
        self.model = pw.wrap_model(self.original, pw.load_policy("fp32", **options), backend)
        self.new_optimizer(optimizer)
        self.pending, self.seed, self.tolerance = [], 0, 1e-5 if policy in EXACT else 5e-3
        self.forward_is_old = False  # whether the latest backward's forward came before another backward
        self.backwards = 0

    def _forward(self, heads=("usual", "usual"), through_original=False):
        self.seed += 1
        model = self.original if through_original else self.model
        ours = model(batch(self.seed, rank()), heads[rank()])
        return Pending(ours, self.reference.loss(self.seed, heads), self.backwards)

    def _backward(self, loss, by_optimizer, made_from=None, **options):
        self.forward_is_old = made_from is not None and made_from.backwards_before < self.backwards
        self.backwards += 1
        if by_optimizer or self.policy == "scaled":
            self.optimizer.backward(loss, **options)
        else:
            loss.backward(**options)

    def new_optimizer(self, kind):
        self.optimizer = pw.wrap_optimizer(OPTIMIZERS[kind](self.model.parameters()), self.model)
        self.reference.optimizer = OPTIMIZERS[kind](self.reference.model.parameters())

    def forward(self, heads, through_original):
        self.pending.append(self._forward(heads, through_original))

    def evaluate(self, mode):
        with {"no_grad": torch.no_grad, "inference": torch.inference_mode}[mode]():
            got = self.model.eval()(batch(0, rank())).item()
            assert got == pytest.approx(
                self.reference.model(batch(0, rank())).item(), rel=20 * self.tolerance
            )
        self.model.train()

    def backward(self, by_optimizer, local, factor, heads):
        """Of the latest loss, or of a new one."""
        with pw.no_sync(self.model, local):
            loss = self.pending.pop() if self.pending else self._forward(heads)
            self._backward(loss.ours * factor, by_optimizer, loss)
        self.reference.backward(loss.theirs * factor)

    def second_loss(self, how):
        first = self._forward()
        if how == "retained":
            self._backward(first.ours, True, retain_graph=True)
            self.reference.backward(first.theirs)
            second = first
        else:
            other = self._forward(("rare", "usual"))
            second = Pending(first.ours + other.ours, first.theirs + other.theirs, self.backwards)
        self._backward(second.ours, True, second)
        self.reference.backward(second.theirs)

    def clip(self, how, limit):
        theirs = self.reference
        if all(param.grad is None for param in theirs.model.parameters()) or not theirs.is_finite():
            return  # torch's clips raise on the one, and hide the other from the step
        theirs.loop_clips = True
        if how == "torch's by value":
            for model in (self.model, theirs.model):
                nn.utils.clip_grad_value_(model.parameters(), limit)
            return
        expected = nn.utils.clip_grad_norm_(theirs.model.parameters(), limit)
        if how == "ours":
            got = pw.clip_grad_norm_(self.model, limit)
        else:
            got = nn.utils.clip_grad_norm_(self.model.parameters(), limit)
        assert got.item() == pytest.approx(expected.item(), rel=20 * self.tolerance)

    def zero_grad(self, owner, set_to_none):
        {"model": self.model, "original": self.original, "optimizer": self.optimizer}[owner].zero_grad(
            set_to_none
        )
        self.reference.optimizer.zero_grad(set_to_none)

    def error(self, fail, fail_in, owner):
        with pytest.raises(Planted):
            self._backward(self.model(batch(0, rank()), fail=fail, fail_in=fail_in), True)
        if owner == "stock" and self.policy != "scaled":
            self.optimizer.optimizers[0].zero_grad()
        self.zero_grad("optimizer" if owner == "stock" else owner, True)
        self.pending.clear()

    def edit(self, through):
        self.pending.clear()
        with torch.no_grad():
            for param in (self.original if through == "original" else self.model).parameters():
                (param.data if through == "data" else param).mul_(0.9)
            for param in self.reference.model.parameters():
                param.mul_(0.9)

    def freeze(self, part, trains):
        """The heads always train, so that there is a backward to run."""
        self.pending.clear()
        for model in (self.model, self.reference.model):
            for name, param in model.named_parameters():
                if name.startswith(part):
                    param.requires_grad_(trains)

    def reload(self):
        self.pending.clear()
        weights = {name: weight + 0.01 for name, weight in self.reference.model.state_dict().items()}
        self.model.load_state_dict(weights)
        self.reference.model.load_state_dict(weights)

    def step(self, owner, set_to_none):
        self.pending.clear()
        self.optimizer.step()
        self.reference.step()
        self.zero_grad(owner, set_to_none)


def action(name, *choices):
    return st.tuples(st.just(name), *map(st.sampled_from, choices))


EITHER, OWNERS = [False, True], ["model", "original", "optimizer"]
HEADS = [("usual", "usual"), ("usual", "rare"), ("rare", "rare")]  # for each rank
PARTS = ["blocks", "blocks.0", "blocks.1", "blocks.0.norm", "blocks.1.up.weight", "first"]
BACKWARD = action("backward", EITHER, EITHER, [1.0, 1.0, 1.0, 0.25, 8.0, 1.0, 1.0, math.inf], HEADS)
ACTIONS = st.one_of(
    BACKWARD,
    BACKWARD.map(tuple),
    action("step", OWNERS, [True, True, False]),
    action("step", OWNERS, [True]),
    action("new_optimizer", list(OPTIMIZERS)),
    action("forward", HEADS, EITHER),
    action("evaluate", ["no_grad", "inference"]),
    action("second_loss", ["summed", "summed", "summed", "retained"]),
    action("clip", ["ours", "torch's by norm", "torch's by value"], [0.1, 5.0]),
    action("zero_grad", OWNERS, EITHER),
    action("error", ["forward", "backward"], [0, 1], [*OWNERS, "stock"]),
    action("edit", ["model", "original", "data"]),
    action("reload"),
    action("freeze", PARTS, EITHER),
    action("freeze", ["blocks.0"], [True]),
)
ENDING = [("backward", True, False, 1.0, HEADS[0]), ("step", "optimizer", True)]


def run(backend, policy, optimizer, first_block_trains, actions):
    """Returns whether the sequence was refused."""
    loop = Loop(backend, policy, optimizer, first_block_trains)
    with warnings.catch_warnings(action="error", category=pw.PrecisionWarning):
        warnings.filterwarnings("ignore", "Step .* was skipped")
        refused = True
        with contextlib.ExitStack() as stack:
            if backend["name"] == "fsdp1":
                stack.enter_context(_allowing("this is a second one"))
            for name, *arguments in [*actions, *ENDING]:
                getattr(loop, name)(*arguments)
            refused = False
    assert loop.forward_is_old or not refused
    weights = pw.full_state_dict(loop.model)
    expected = {name: weight.cpu() for name, weight in loop.reference.model.state_dict().items()}
    assert distance(weights, expected) < loop.tolerance
    # Each rank's own forward shows whether its copies of the weights agree with the other's.
    with torch.no_grad():
        assert len(set(gathered(loop.model(batch(0, 0)).item()))) == 1
    return refused


@contextlib.contextmanager
def _allowing(refusal):
    try:
        yield
    except pw.PolicyError as error:
        if refusal not in str(error):
            raise


@pytest.mark.parametrize("name", ["single", "ddp", "fsdp1", "fsdp2"])
def test_any_sequence_ends_with_plain_torchs_weights(ranks, name, request):
    refusals = []

    @settings(max_examples=request.config.getoption("--sequences"))
    @given(
        st.sampled_from(["zero3", "zero2"]),
        st.sampled_from(list(POLICIES)),
        st.sampled_from(list(OPTIMIZERS)),
        st.booleans(),
        st.lists(ACTIONS, min_size=4, max_size=12),
    )
    def check(shard, policy, optimizer, first_block_trains, actions):
        results = ranks(1 if name == "single" else 2)(
            run, {"name": name, "shard": shard}, policy, optimizer, first_block_trains, actions
        )
        assert len(set(results)) == 1
        refusals.append(results[0])

    check()
    print(f"{name}: {sum(refusals)} of {len(refusals)} sequences refused")
    assert not all(refusals)  # `run` has checked each refusal's cause
