"""Each way in which scripts save resumes bit for bit, or is an error before anything is lost.

docs/checkpoints.md gives the same table as `REFUSED`.
"""

import importlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as helpers

import precisionwrap as pw
from precisionwrap.runtime.runtime import runtime_of
from tests.exports import on_rank_0
from tests.helpers import DEVICE, SHARDED, assert_identical, gathered, on_ranks, rank
from tests.zoo import VOCAB, llama

POLICIES = ["fp32_master", "bf16_master24", "bf16_8bit"]


class Run:
    def __init__(self, policy, backend, net):
        self.policy, self.backend, self.original = policy, backend, net
        self.model = pw.wrap_model(net, policy, backend)
        self.inner = torch.optim.AdamW(pw.param_groups(self.model, 0.1), lr=1e-3)
        self.optimizer = pw.wrap_optimizer(self.inner, self.model)

    def train(self, *seeds):
        for seed in seeds:
            ids = torch.randint(VOCAB, (1, 4), generator=torch.Generator().manual_seed(2 * seed + rank())).to(
                DEVICE
            )
            self.optimizer.backward(self.model(ids, labels=ids).loss)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return pw.full_state_dict(self.model)


def tiny(seed):
    torch.manual_seed(seed)
    return llama(hidden_size=16, intermediate_size=16, num_hidden_layers=1, tie_word_embeddings=True)


# A way saves a run, and returns a function that resumes it in a run that was built with other weights.


def state_dicts(each_rank, model="model", optimizer="optimizer", optimizer_first=False):
    def save(run, folder):
        file = folder / f"{rank() if each_rank else 0}.pt"
        state = {name: getattr(run, name).state_dict() for name in (model, optimizer)}
        torch.save(state, file) if each_rank else on_rank_0(torch.save, state, file)

        def load(run):
            saved = torch.load(file, map_location=DEVICE)
            for name in (optimizer, model) if optimizer_first else (model, optimizer):
                getattr(run, name).load_state_dict(saved[name])

        return load

    return save


def rank_0_alone(run, folder):
    """What a script that was written for DDP does."""
    on_rank_0(
        lambda: torch.save([run.model.module.state_dict(), run.optimizer.state_dict()], folder / "all.pt")
    )

    def load(run):
        weights, state = torch.load(folder / "all.pt", map_location=DEVICE)
        run.model.module.load_state_dict(weights)
        run.inner = torch.optim.AdamW(pw.param_groups(run.model, 0.1))
        run.inner.load_state_dict(state)  # before it is wrapped
        run.optimizer = pw.wrap_optimizer(run.inner, run.model)

    return load


def distributed_helpers(run, folder):
    def state_of(run):
        return dict(
            zip(("model", "optimizer"), helpers.get_state_dict(run.model, run.optimizer), strict=True)
        )

    dcp.save(state_of(run), checkpoint_id=folder)

    def load(run):
        dcp.load(state := state_of(run), checkpoint_id=folder)
        helpers.set_state_dict(
            run.model, run.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )

    return load


def helpers_with_whole_tensors(run, folder):
    options = helpers.StateDictOptions(full_state_dict=True, cpu_offload=True)
    on_rank_0(
        torch.save, helpers.get_state_dict(run.original, run.optimizer, options=options), folder / "all.pt"
    )

    def load(run):
        weights, state = torch.load(folder / "all.pt")
        options = helpers.StateDictOptions(full_state_dict=True)
        helpers.set_state_dict(
            run.original, run.optimizer, model_state_dict=weights, optim_state_dict=state, options=options
        )

    return load


def pretrained(gathers_first):
    def save(run, folder):
        options = {"state_dict": run.model.state_dict()} if gathers_first else {}
        run.model.save_pretrained(folder / "model", **options)
        torch.save(run.optimizer.state_dict(), folder / f"{rank()}.pt")
        gathered("saved")

        def load(fresh):
            net = type(tiny(0)).from_pretrained(folder / "model", dtype=torch.float32).train()
            fresh.__init__(run.policy, run.backend, net)
            fresh.optimizer.load_state_dict(torch.load(folder / f"{rank()}.pt", map_location=DEVICE))

        return load

    return save


def ours(run, folder):
    pw.save_checkpoint(folder, run.model, run.optimizer)
    return lambda run: pw.load_checkpoint(folder, run.model, run.optimizer)


WAYS = {
    "rank 0's file": state_dicts(each_rank=False),
    "rank 0's file, of the original and the inner": state_dicts(
        False, "original", "inner", optimizer_first=True
    ),
    "each rank's file": state_dicts(each_rank=True, optimizer_first=True),
    "each rank's file, of the original and the inner": state_dicts(True, "original", "inner"),
    "the helpers": distributed_helpers,
    "the helpers, whole": helpers_with_whole_tensors,
    "save_pretrained": pretrained(gathers_first=False),
    "save_pretrained with a state dict": pretrained(gathers_first=True),
    "save_checkpoint": ours,
}
ON_BOTH = {
    "rank 0's file": "loading",
    "rank 0's file, of the original and the inner": "loading",
    "save_pretrained": "saving",
}
REFUSED = {"fsdp1": ON_BOTH | {"the helpers": "saving", "the helpers, whole": "saving"}, "fsdp2": ON_BOTH}


@pytest.mark.sweep
@on_ranks("single", "ddp", "fsdp1", "fsdp2", ("auto", 2), policy=POLICIES)
def test_every_way_resumes_bit_for_bit_or_is_refused(backend, policy, tmp_path):
    run, loads, refused = Run(policy, backend, tiny(0)), {}, {}
    run.train(0, 1)
    ways = WAYS if backend in SHARDED else WAYS | {"rank 0 alone": rank_0_alone}
    for index, (name, save) in enumerate(ways.items()):
        on_rank_0((tmp_path / str(index)).mkdir)
        try:
            loads[name] = save(run, tmp_path / str(index))
        except pw.PolicyError:
            refused[name] = "saving"
    expected = run.train(2, 3)

    for name, load in loads.items():
        fresh = Run(policy, backend, tiny(1))
        try:
            load(fresh)
        except pw.PolicyError as error:
            assert "save_checkpoint" in str(error) and not fresh.optimizer.state
            refused[name] = "loading"
            continue
        got = fresh.train(2, 3)
        assert all(torch.equal(got[key], expected[key]) for key in expected), name
    assert refused == REFUSED.get(backend, {})


@pytest.mark.sweep
@on_ranks(policy=POLICIES)
def test_lightnings_hooks_may_filter_or_rebuild_a_checkpoint(backend, policy, tmp_path):
    modules = importlib.import_module("tests.integrations.lightning_modules")

    def fit(folder, resume=None):
        module, trainer = (
            modules.Filtering(),
            modules.trainer(folder, policy, backend, keep=-1, limit_train_batches=2, limit_val_batches=0),
        )
        trainer.fit(module, modules.loader(0), ckpt_path=resume)
        return pw.full_state_dict(module)

    expected = fit(tmp_path)
    gathered("saved")
    assert "net.first.weight" not in torch.load(tmp_path / "epoch=0.ckpt")["state_dict"]
    assert_identical(fit(tmp_path / "again", tmp_path / "epoch=0.ckpt"), expected)


@on_ranks(*SHARDED, policy=["fp32", "bf16_master24", "bf16_8bit"])
def test_whole_state_is_cut_into_shards_and_a_shard_is_refused_on_ddp(backend, policy):
    whole, sharded = Run(policy, "ddp", tiny(0)), Run(policy, backend, tiny(1))
    whole.train(0, 1)
    sharded.model.load_state_dict(whole.model.state_dict())
    sharded.optimizer.load_state_dict(whole.optimizer.state_dict())
    assert_identical(sharded.train(2), whole.train(2))
    with pytest.raises(
        pw.PolicyError, match='backend="fsdp2"' if backend == "fsdp2" else "as fsdp1 saves it"
    ):
        Run(policy, "auto", tiny(0)).optimizer.load_state_dict(sharded.optimizer.state_dict())


@on_ranks(*SHARDED)
def test_a_stock_optimizer_refuses_another_ranks_state(backend, tmp_path):
    model = pw.wrap_model(torch.nn.Linear(8, 8, bias=False), "fp32_master", backend)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(8, device=DEVICE)).sum().backward()
    optimizer.step()
    on_rank_0(torch.save, optimizer.state_dict(), tmp_path / "state.pt")
    with pytest.raises(pw.PolicyError, match="a file of its own"):
        optimizer.load_state_dict(torch.load(tmp_path / "state.pt"))


@on_ranks("single", policies=[("bf16_8bit", "fp32"), ("fp32", "bf16_8bit"), ("bf16_sr", "fp32")])
def test_moments_of_another_dtype_are_converted(policies):
    first, second = (Run(policy, "single", tiny(0)) for policy in policies)
    start = first.train(0, 1)
    second.model.load_state_dict(start)
    second.inner.load_state_dict(first.inner.state_dict())
    name = "model.layers.0.mlp.up_proj.weight"
    ends = [run.train(2)[name].float() - start[name].float() for run in (first, second)]
    assert torch.cosine_similarity(*(end.flatten() for end in ends), dim=0) > 0.9


@on_ranks("single")
def test_hidden_bits_are_not_put_under_other_weights():
    first, other = (Run("bf16_master24", "single", tiny(seed)) for seed in (0, 1))
    first.train(0)
    before = torch.cat(
        [shard.hidden for shard in runtime_of(other.model).shards() if shard.hidden is not None]
    )
    other.optimizer.load_state_dict(first.optimizer.state_dict())
    after = torch.cat(
        [shard.hidden for shard in runtime_of(other.model).shards() if shard.hidden is not None]
    )
    assert torch.equal(after, before) and before.any()
