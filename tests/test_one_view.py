"""The wrapped model and the object that was passed behave alike, and `auto` keeps a DDP script working."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh

import precisionwrap as pw
from precisionwrap import auto
from tests.helpers import DEVICE, SHARDED, Dot, assert_identical, on_ranks, rank, step, wrapped_sgd


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(2))
        self.head, self.seen = nn.Linear(4, 3), 0
        self.register_buffer("centre", None)

    def forward(self, x):
        self.seen, self.centre = self.seen + len(x), x.mean(0)
        for block in self.blocks:
            x = block(x)
        return self.head(x).float().square().mean()

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


def batch():
    return torch.randn(5, 4, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def tensors(state):
    return {key: value.cpu() for key, value in state.items() if isinstance(value, torch.Tensor)}


@on_ranks()
def test_both_objects_give_and_take_the_plain_models_state(backend):
    plain, net = Net().to(DEVICE), Net(1)
    net.blocks[1] = checkpoint_wrapper(net.blocks[1])
    net.head = torch.compile(net.head, backend="eager")
    model = pw.wrap_model(net, "fp32", backend)
    plain(batch()), model(batch()[:2])
    for each in (model, net):
        each.load_state_dict(plain.state_dict())
        state = each.state_dict()
        assert list(state) == list(plain.state_dict()) and state["_extra_state"] == {"seen": 5}
        assert {type(tensor) for tensor in tensors(state).values()} == {torch.Tensor}
        assert_identical(tensors(state), tensors(plain.state_dict()))
        plain.blocks[0](batch())  # other statistics for the second load
    net.eval()
    assert not model.training and "centre" in dict(model.named_buffers())


@on_ranks()
def test_a_models_own_hooks_see_whole_tensors_and_its_parts_can_be_loaded(backend):
    net = Net()
    net.head.register_state_dict_post_hook(
        lambda _, state, prefix, __: state.update({f"{prefix}sum": state[f"{prefix}weight"].sum()})
    )
    model = pw.wrap_model(net, "fp32", backend)
    net.blocks[0].load_state_dict(Net(1).blocks[0].state_dict())
    state = nn.ModuleDict({"around": model}).state_dict()
    assert state["around.head.sum"].cpu() == Net().head.weight.sum()
    assert torch.equal(state["around.blocks.0.0.weight"].cpu(), Net(1).blocks[0][0].weight)
    if backend in SHARDED:
        with pytest.raises(pw.PolicyError, match="only shards of this part"):
            net.head.state_dict()


@on_ranks()
def test_a_state_dict_that_does_not_fit_changes_nothing_and_is_a_runtime_error_too(backend):
    net = Net()
    before = pw.full_state_dict(pw.wrap_model(net, "fp32", backend))
    other = Net(1)
    other.blocks[0](batch().cpu())
    for change in ({"head.bias": torch.ones(9)}, {"unknown": torch.ones(1)}):
        with pytest.raises(RuntimeError, match=next(iter(change))) as raised:
            net.load_state_dict(other.state_dict() | change)
        assert isinstance(raised.value, pw.PolicyError)
    assert_identical(pw.full_state_dict(net), before)


@on_ranks()
def test_a_checkpoint_holds_extra_state_and_late_buffers(backend, tmp_path):
    first, second = (pw.wrap_model(Net(), "fp32_master", backend) for _ in range(2))
    first(batch())
    pw.save_checkpoint(tmp_path / "saved", first)
    pw.load_checkpoint(tmp_path / "saved", second)
    assert second.seen == 5 and torch.equal(second.centre, batch().mean(0))


@on_ranks(policy=["fp32_master", "bf16_sr"])
def test_a_move_to_where_it_is_does_nothing_and_any_other_is_refused(backend, policy):
    net = Net()
    model, optimizer = wrapped_sgd(net, policy, backend)
    before = pw.full_state_dict(model)
    for each in (model, net, net.blocks[0], nn.ModuleList([net])):
        assert each.to(DEVICE) is each
        for move in (each.bfloat16, each.half, each.double, lambda each=each: each.to("meta")):
            with pytest.raises(pw.PolicyError, match="cannot move"):
                move()
    assert_identical(pw.full_state_dict(model), before)
    step(model, optimizer, batch())


@on_ranks("single", "ddp", policy=["fp32_master", "bf16_master24"])
def test_one_rank_may_cast_to_fp32_for_its_last_save(backend, policy):
    values = torch.randn(64, generator=torch.Generator().manual_seed(0))
    net = Dot(values)
    model, optimizer = wrapped_sgd(net, policy, backend)
    x = torch.ones(64, device=DEVICE)
    seen = model(x).item()
    if rank() == 0:
        torch.testing.assert_close(net.to(torch.float32).state_dict()["w"].cpu(), values, rtol=2**-15, atol=0)
        assert model(x).item() == seen
    if policy == "fp32_master":
        step(model, optimizer, x)
    elif rank() == 0:
        for call in (optimizer.step, model(x).backward):
            with pytest.raises(pw.PolicyError, match="has been cast to fp32"):
                call()


@on_ranks()
def test_a_copy_is_a_plain_model_or_on_shards_an_error(backend):
    net = Net()
    model = pw.wrap_model(net, "fp32_master", backend)
    for duplicate in (copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))):
        for each in (model, net, net.head):
            if backend in SHARDED:
                with pytest.raises(pw.PolicyError, match="cannot be copied"):
                    duplicate(each)
                continue
            twin = duplicate(each).half()
            assert type(twin) in (Net, nn.Linear) and next(twin.parameters()).dtype == torch.float16
            twin.load_state_dict(twin.state_dict())
    assert net.head.weight.dtype == torch.float32


@on_ranks("single")
def test_a_target_network_may_be_loaded_inside_forward():
    class Learner(nn.Module):
        def __init__(self):
            super().__init__()
            self.online, self.target = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)

        def forward(self, x):
            before = self.target(x)
            self.target.load_state_dict(self.online.state_dict())
            return before, self.target(x), self.online(x)

    model = pw.wrap_model(Learner(), "fp32_master")
    before, after, online = model(batch())
    assert torch.equal(after, online) and not torch.equal(before, after)
    assert torch.equal(model.target.weight, model.online.weight)


@on_ranks(("auto", 2))
def test_auto_is_ddp_unless_something_asks_for_shards():
    def chosen(net=None, policy="fp32_master", backend="auto", **options):
        lines = pw.describe(
            pw.wrap_model(net or nn.Linear(256, 256), policy, backend, **options)
        ).splitlines()
        return next(line for line in lines if line.startswith("backend: ")).removeprefix(
            "backend: auto chose "
        )

    assert chosen().startswith(
        "ddp, since a whole copy of the training state, 1.0 MiB, takes at most a third"
    )
    with torch.device("meta" if rank() else "cpu"):
        partly_meta = nn.Linear(2, 2)
    assert chosen(partly_meta) == "fsdp2, since the model has weights on the meta device"
    assert chosen(mesh=init_device_mesh(DEVICE.type, (2,))) == "fsdp2, since a mesh was given"
    assert chosen(backend={"shard": "zero2"}) == "fsdp2, since backend.shard is set"
    assert chosen(Net(), backend={"units": ["head"]}) == "fsdp2, since backend.units is set"
    assert chosen(policy="bf16_lean").startswith("fsdp2, since update_in_backward")
    # One rank has little memory: enough for 8 bytes a parameter, and not for 16.
    sharers = 2 if DEVICE.type == "cpu" or torch.accelerator.device_count() == 1 else 1
    with mock.patch.object(auto, "_memory", lambda _: sharers * 2**21 if rank() else 2**40):
        assert chosen().startswith("fsdp2, since a whole copy") and chosen(policy="bf16_sr").startswith("ddp")


@on_ranks(("auto", 2))
def test_ddps_own_attributes_work(backend):
    net = Dot([1.0])
    model = pw.wrap_model(net, "fp32")
    with model.no_sync():
        model(torch.tensor([rank() + 1.0], device=DEVICE)).backward()
    assert model.module is net and net.w.grad.item() == rank() + 1
