"""`wrap_accelerator`, against the same scripts on a stock Accelerator."""

import contextlib
import copy
import functools
import importlib
import itertools
import os
import pickle
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import precisionwrap as pw
from precisionwrap.policy.sources import CONF
from precisionwrap.runtime.runtime import runtime_of
from tests.failing_disk import failing_disk
from tests.helpers import DEVICE, DISTRIBUTED, assert_identical, collectives, distance, on_ranks, rank

GROUPS = (("single", 1), ("all", 2))


def backends(backend):
    return DISTRIBUTED if backend == "all" else [backend]


def scripts():
    """Imported in the ranks only."""
    return importlib.import_module("tests.integrations.accelerate_scripts")


def start(policy, backend="auto", *, order="together", seed=0, optimizer_class=torch.optim.AdamW, **options):
    accelerator = scripts().accelerator_under(policy, backend, **{"gradient_accumulation_steps": 2} | options)
    return scripts().regression(accelerator, order, seed, optimizer_class)


def weights(run):
    return scripts().weights(run.accelerator, *run.models)


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-5)


# Training


@pytest.mark.sweep
@on_ranks(*GROUPS, setting=[("together", "norm"), ("models first", "value"), ("optimizer first", None)])
def test_under_fp32_it_equals_the_stock_script(backend, setting):
    order, clip = setting
    # Under SGD, a clip that was added or lost would show in the weights.
    sgd = functools.partial(torch.optim.SGD, momentum=0.9)
    options = {"order": order, "optimizer_class": torch.optim.AdamW if clip == "norm" else sgd}
    stock = start(None, **options)
    log = scripts().epoch(stock, clip)
    expected = weights(stock)
    for each in backends(backend):
        run = start("fp32", each, mixed_precision="bf16", **options)
        assert scripts().epoch(run, clip) == pytest.approx(log, rel=1e-5)
        assert_close(weights(run), expected)
        assert f"on {each}" in pw.describe(run.encoder)


@on_ranks(*GROUPS)
def test_a_gan_with_two_optimizers_equals_the_stock_script(backend):
    expected = scripts().gan(scripts().accelerator_under(None))
    for each in backends(backend):
        assert_close(scripts().gan(scripts().accelerator_under("fp32", each)), expected)


@on_ranks("single", "fsdp2")
def test_two_optimizers_share_a_loss_scale_and_are_not_stepped_in_backward(backend):
    def trained(policy, **overrides):
        return scripts().gan(scripts().accelerator_under(pw.load_policy(policy, **overrides), backend))

    assert_close(trained("fp32", loss_scale=1024.0), trained("fp32"))
    assert_identical(trained("bf16_lean"), trained("bf16_lean", update_in_backward=False))


@pytest.mark.slow
@on_ranks("single", "fsdp2")
def test_every_preset_follows_fp32(backend):
    reference = start("fp32", backend)
    before = weights(reference)
    scripts().epoch(reference, clip=None)
    expected = weights(reference)
    presets = sorted(file.stem for file in (CONF / "policy").glob("*.yaml"))
    assert len(presets) > 6
    for preset in presets:
        overrides = {"fp8": {"float8": {"emulate": True}}, "fp16_master": {"loss_scale": {"init": 256.0}}}
        run = start(pw.load_policy(preset, **overrides.get(preset, {})), backend)
        scripts().epoch(run, clip=None)
        assert distance(weights(run), expected) < 0.3 * distance(before, expected), preset


@on_ranks("single", "ddp")
def test_a_step_that_overflows_is_reported_and_holds_the_schedule(backend):
    run, seen = start(pw.load_policy("fp16_master", loss_scale={"init": 2.0**19}), backend), []

    def note():
        seen.append((run.accelerator.optimizer_step_was_skipped, run.schedule.get_last_lr()[0]))

    for _ in range(4):
        scripts().epoch(run, after_step=note)
    assert seen[0] == (True, 1e-2) and not seen[-1][0] and seen[-1][1] < 1e-2


@on_ranks("ddp")
def test_accumulation_reduces_only_the_last_micro_batch(backend):
    run, counts = start("fp32", backend), []
    for _ in range(2):
        with collectives() as seen, run.accelerator.accumulate(run.decoder):
            run.accelerator.backward(run.decoder(torch.ones(1, 16)).sum())
        counts.append(sum(name == "allreduce" for name, _ in seen))
    assert counts[0] == 0 < counts[1]


# Preparing


@on_ranks("single", "ddp")
def test_prepare_returns_what_the_script_expects(backend):
    accelerator, net, loss = scripts().accelerator_under("bf16_sr", backend), scripts().Net(), nn.MSELoss()
    prepared, reference, same_loss = accelerator.prepare(net, copy.deepcopy(net).requires_grad_(False), loss)
    assert (prepared if backend == "single" else prepared.module) is net is accelerator.unwrap_model(prepared)
    assert accelerator.prepare(prepared) is prepared and same_loss is loss
    assert_identical(reference.state_dict(), prepared.state_dict())

    accelerator.free_memory()
    prepared, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 1.0))
    before = net.head.bias.float()
    accelerator.backward(prepared(torch.ones(1, 16)).sum())
    optimizer.step()
    torch.testing.assert_close(net.head.bias.float(), before - 1, rtol=0.01, atol=0)


@on_ranks("single")
def test_a_pattern_needs_to_match_in_one_model_only():
    def prepare(pattern):
        accelerator = scripts().accelerator_under(pw.load_policy("bf16_sr", keep_fp32={"names": [pattern]}))
        return accelerator.prepare(nn.Sequential(nn.Linear(2, 2)), scripts().Net())

    other, net = prepare("head")
    assert (other[0].weight.dtype, net.head.weight.dtype) == (torch.bfloat16, torch.float32)
    with pytest.raises(pw.PolicyError, match='"haed", which matches nothing'):
        prepare("haed")


@on_ranks("single", "fsdp1", "fsdp2")
def test_state_that_was_loaded_before_prepare_and_a_group_that_is_added_after(backend):
    def trained(policy):
        accelerator, net = scripts().accelerator_under(policy, backend), scripts().Net().to(DEVICE)
        inputs, head = torch.randn(4, 16, device=DEVICE), list(net.head.parameters())
        optimizer = torch.optim.AdamW(net.blocks.parameters(), 0.01)
        net(inputs).square().sum().backward()
        optimizer.step()
        net.zero_grad()
        net, optimizer = accelerator.prepare(net, optimizer)
        optimizer.add_param_group({"params": head})
        accelerator.backward(net(inputs).sum())
        optimizer.step()
        return scripts().weights(accelerator, net)

    assert_close(trained("fp32"), trained(None))


@on_ranks("ddp", "fsdp2")
def test_a_backbone_is_unfrozen_midway(backend):
    def trained(accelerator, wrap):
        backbone, head = scripts().Net().requires_grad_(False), nn.Linear(16, 1)
        optimizer = torch.optim.AdamW([*backbone.parameters(), *head.parameters()], 0.01)
        backbone, head, optimizer = wrap(backbone.to(DEVICE), head.to(DEVICE), optimizer)
        for step, inputs in enumerate(torch.randn(4, 2, 16, device=DEVICE)):  # the same on every rank
            accelerator.unwrap_model(backbone).blocks.requires_grad_(step > 1)
            accelerator.backward(head(backbone(inputs)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return scripts().weights(accelerator, backbone, head)

    expected = trained(scripts().accelerator_under(None), lambda *made: made)  # DDP cannot follow this
    accelerator = scripts().accelerator_under(pw.load_policy("fp32", may_train=["blocks"]), backend)
    assert_close(trained(accelerator, accelerator.prepare), expected)


@on_ranks("single", "fsdp2")
def test_what_cannot_be_honoured_is_refused(backend):
    under = scripts().accelerator_under
    wrapped = pw.wrap_model(net := scripts().Net(), "bf16_sr", backend)
    for model in (wrapped, net):
        with pytest.raises(pw.PolicyError, match=r"pw.wrap_accelerator\(accelerator, policy\)"):
            under(None).prepare(model)
    with pytest.raises(pw.PolicyError, match="wrapped already"):
        under("bf16_sr").prepare(wrapped)
    with pytest.raises(pw.PolicyError, match="Call wrap_accelerator once"):
        pw.wrap_accelerator(under("fp32"), "fp32")
    with pytest.raises(pw.PolicyError, match="before prepare"):
        pw.wrap_accelerator(start(None).accelerator, "fp32")
    with pytest.raises(pw.PolicyError, match="cannot honour reproducible"):
        under(pw.load_policy("fp32", reproducible=True))
    with pytest.raises(pw.PolicyError, match="An FSDP plugin"), mock.patch.dict(os.environ):
        under("fp32", fsdp_plugin=importlib.import_module("accelerate").FullyShardedDataParallelPlugin())

    accelerator, net = under("fp32", backend), scripts().Net()
    held = [*net.parameters(), nn.Parameter(torch.ones(3))]
    net, _ = accelerator.prepare(net, torch.optim.SGD(held, 0.1))
    with pytest.raises(pw.PolicyError, match=r"shape \[3\] from no prepared model"):
        accelerator.backward(net(torch.ones(1, 16)).sum())
    if backend == "fsdp2":
        with pytest.raises(pw.PolicyError, match="as it was before wrapping replaced it"):
            nn.utils.clip_grad_norm_(held, 1.0)
        with pytest.raises(pw.PolicyError, match="even_batches=True"):
            accelerator.join_uneven_inputs([net], even_batches=False)


@on_ranks("single", "fsdp2")
def test_models_that_share_a_weight_are_refused_before_either_is_changed(backend):
    accelerator, encoder, decoder = scripts().accelerator_under("bf16_sr", backend), *two_nets()
    decoder.head.weight = encoder.head.weight
    with pytest.raises(pw.PolicyError, match="head.weight of Net also belongs to another model"):
        accelerator.prepare(encoder, decoder)
    assert encoder.head.weight.dtype == torch.float32
    accelerator.prepare(encoder)
    with pytest.raises(pw.PolicyError, match="also belongs to another model"):
        accelerator.prepare(decoder)


def two_nets():
    return scripts().Net().to(DEVICE), scripts().Net(seed=1).to(DEVICE)


@on_ranks("single", "fsdp2")
def test_a_model_that_is_prepared_later_joins_the_optimizer(backend):
    def trained(policy):
        accelerator, first, second = scripts().accelerator_under(policy, backend), *two_nets()
        inputs = torch.randn(4, 16, device=DEVICE)
        net, optimizer = accelerator.prepare(first, torch.optim.SGD(first.parameters(), 0.1, momentum=0.9))
        for step in range(3):
            if step == 1:
                optimizer.add_param_group({"params": second.parameters()})
                net = nn.Sequential(net, accelerator.prepare(second))
            accelerator.backward(net(inputs).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return scripts().weights(accelerator, first, second)

    assert_close(trained(pw.load_policy("fp32", loss_scale=1024.0)), trained(None))


@on_ranks("single")
def test_training_goes_on_after_free_memory():
    run, expected = start(pw.load_policy("fp32", loss_scale=1024.0)), start("fp32")
    run.accelerator.free_memory()
    assert scripts().epoch(run) == pytest.approx(scripts().epoch(expected), rel=1e-5)


@on_ranks("single")
def test_what_is_not_prepared_gets_no_scaled_step_and_no_autocast():
    accelerator = scripts().accelerator_under(
        pw.load_policy("fp32", loss_scale=1024.0), mixed_precision="bf16"
    )
    (net, other), inputs = two_nets(), torch.ones(1, 16, device=DEVICE)
    net, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1))
    accelerator.backward(other(net(inputs)).sum())
    optimizer.step()
    with pytest.raises(pw.PolicyError, match="carries the policy's loss scale"):
        torch.optim.SGD(other.parameters(), 0.1).step()
    with pytest.raises(pw.PolicyError, match="put torch.autocast around"), accelerator.autocast():
        other.head.bfloat16()(inputs)


@on_ranks("fsdp2")
def test_what_would_take_shards_for_whole_weights_is_refused(backend):
    run = start("fp32", backend)
    loss = run.decoder(torch.ones(1, 16)).sum() + run.params[-1].square().sum()
    with pytest.raises(pw.PolicyError, match="head.bias as it was before the model was sharded"):
        run.accelerator.backward(loss)
    with pytest.raises(pw.PolicyError, match="cannot be copied or pickled"):
        pickle.dumps(run.optimizer)
    local_sgd = importlib.import_module("accelerate.local_sgd").LocalSGD(run.accelerator, run.decoder, 2)
    with pytest.raises(pw.PolicyError, match="Pass enabled=False"), local_sgd:
        pass


# Saving


@on_ranks("single")
def test_a_pickled_optimizer_is_a_plain_one_with_its_state():
    run = start("fp32")
    scripts().epoch(run)
    plain = pickle.loads(pickle.dumps(run.optimizer))
    assert type(plain) is torch.optim.AdamW and len(plain.state) == len(run.params)
    torch.testing.assert_close(list(plain.state.values()), list(run.optimizer.state.values()))


@on_ranks("fsdp2")
def test_an_optimizer_that_is_also_registered_resumes_and_a_lost_state_is_named(backend, tmp_path):
    run, resumed = start("fp32", backend), start("fp32", backend, seed=5)
    for each in (run, resumed):
        each.accelerator.register_for_checkpointing(each.optimizer)
    scripts().epoch(run)
    run.accelerator.save_state(tmp_path)
    resumed.accelerator.load_state(tmp_path)
    assert scripts().epoch(resumed) == scripts().epoch(run)
    if rank() == 0:
        shutil.rmtree(tmp_path / "precisionwrap")
    with pytest.raises(pw.CheckpointError, match="has no optimizer state"):
        resumed.accelerator.load_state(tmp_path)


@pytest.mark.sweep
@on_ranks(*GROUPS, policy=["bf16_sr", "bf16_master24", "bf16_8bit", "fp16_master"])
def test_load_state_goes_on_bit_for_bit_and_on_another_backend(backend, policy, tmp_path):
    policy = pw.load_policy(policy, **({"loss_scale": {"init": 2.0**17}} if policy == "fp16_master" else {}))

    def finish(run, ema):
        log = scripts().epoch(run, after_step=ema.update)
        with ema.applied():
            return str(log), weights(run), runtime_of(run.decoder).updates

    for each in backends(backend):
        whole = start(policy, each)
        ema = pw.Ema(whole.decoder, 0.9)
        scripts().epoch(whole, after_step=ema.update)
        whole.accelerator.save_state(tmp_path / each)
        log, expected, updates = finish(whole, ema)

        resumed = start(policy, each, seed=5)
        resumed.accelerator.load_state(tmp_path / each)
        again = finish(resumed, pw.Ema(resumed.decoder, 0.9))
        assert_identical(again[1], expected)
        assert_identical(weights(resumed), weights(whole))
        assert (again[0], again[2]) == (log, updates)
    moved = start(policy, "ddp", seed=5)
    moved.accelerator.load_state(tmp_path / each)
    assert distance(finish(moved, pw.Ema(moved.decoder, 0.9))[1], expected) < 5e-3


@on_ranks("fsdp2")
def test_folders_from_a_stock_run_and_for_a_script_that_only_evaluates(backend, tmp_path):
    start("fp32", backend).accelerator.save_state(tmp_path)  # which the stock run writes over
    stock = start(None)
    scripts().epoch(stock)
    stock.accelerator.save_state(tmp_path)
    scripts().epoch(stock)
    run = start("fp32", backend, seed=5)
    run.accelerator.load_state(tmp_path)
    scripts().epoch(run)
    assert_close(weights(run), weights(stock))

    run.accelerator.save_state(tmp_path)
    accelerator = scripts().accelerator_under("fp32", backend)
    models = accelerator.prepare(scripts().Net(seed=7), scripts().Net(seed=8))
    accelerator.load_state(tmp_path)
    assert_identical(scripts().weights(accelerator, *models), weights(run))
    accelerator.prepare(*(torch.optim.AdamW(model.parameters()) for model in models))
    with pytest.raises(pw.CheckpointError, match="no state for model-1.optimizer-1"):
        accelerator.load_state(tmp_path)


@pytest.mark.slow
@on_ranks("ddp", "fsdp1", "fsdp2")
def test_a_language_models_script(backend, tmp_path):
    def final(name, policy, resume=None):
        scripts().language_model(scripts().accelerator_under(policy, backend), tmp_path / name, resume)
        return load_file(tmp_path / name / "model.safetensors")

    assert_close(final("fp32", "fp32"), final("stock", None))
    whole = final("whole", "bf16_sr")
    assert_identical(final("resumed", "bf16_sr", tmp_path / "whole/epoch_0"), whole)


@pytest.mark.slow
@on_ranks("ddp")
def test_a_diffusion_script_that_saves_from_rank_0_alone(tmp_path):
    def final(name, policy, resume=None):
        scripts().diffusion(scripts().accelerator_under(policy), tmp_path / name, resume)
        return load_file(tmp_path / name / "model.safetensors")

    assert_close(final("fp32", "fp32"), final("stock", None))
    whole = final("whole", "bf16_master24")
    assert_identical(final("resumed", "bf16_master24", tmp_path / "whole/checkpoint-0"), whole)


@on_ranks("fsdp2")
def test_on_shards_a_save_from_rank_0_alone_says_what_to_change(backend, tmp_path):
    run = start("fp32", backend)
    with pytest.raises(
        pw.PolicyError, match="outside `if accelerator.is_main_process`" if rank() == 0 else "One rank"
    ):
        run.accelerator.save_state(tmp_path) if rank() == 0 else run.accelerator.save_model(
            run.encoder, tmp_path
        )
    assert not os.listdir(tmp_path)
    dist.barrier()
    run.accelerator.save_model(run.encoder, tmp_path)
    expected = pw.full_state_dict(run.encoder)
    dist.barrier()
    assert_identical(load_file(tmp_path / "model.safetensors"), expected)


def numbering(folder, **options):
    configuration = importlib.import_module("accelerate.utils").ProjectConfiguration
    return configuration(str(folder), automatic_checkpoint_naming=True, **options)


@on_ranks("ddp", "fsdp2")
def test_numbered_folders_rotate(backend, tmp_path):
    run = start("bf16_sr", backend, project_config=numbering(tmp_path, total_limit=2, iteration=8))
    for _ in range(3):
        scripts().epoch(run)
        run.accelerator.save_state()
    resumed = start("bf16_sr", backend, seed=5, project_config=numbering(tmp_path, iteration=10))
    resumed.accelerator.load_state()
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["checkpoint_10", "checkpoint_9"]
    assert_identical(weights(resumed), weights(run))
    with pytest.raises(pw.CheckpointError, match="checkpoint_10 exists already"):
        resumed.accelerator.save_state()


@pytest.mark.slow
@on_ranks("single")
def test_whichever_write_of_a_save_fails_a_whole_one_resumes(tmp_path):
    run = start("fp32", project_config=numbering(tmp_path))
    for number in itertools.count(1):
        project = run.accelerator.project_configuration = numbering(tmp_path / str(number), total_limit=1)
        run.accelerator.save_state()
        states = [weights(run)]
        scripts().epoch(run)
        states.append(weights(run))
        with failing_disk(tmp_path, number, killed=True) as disk, contextlib.suppress(Exception):
            run.accelerator.save_state()
        if not disk.fired:
            break
        run.accelerator.load_state()
        assert min(distance(weights(run), state) for state in states) == 0, disk.fired
        if number == 12:
            with pytest.raises(pw.CheckpointError, match="cut short"):
                run.accelerator.load_state(f"{project.project_dir}/checkpoints/checkpoint_1")
    assert number > 30


@on_ranks("single")
def test_save_checkpoint_takes_a_prepared_optimizer(tmp_path):
    policy = pw.load_policy("fp16_master", loss_scale={"init": 2.0**19})
    run, resumed = start(policy), start(policy)
    scripts().epoch(run)
    pw.save_checkpoint(tmp_path, run.decoder, run.optimizer)
    pw.load_checkpoint(tmp_path, resumed.decoder, resumed.optimizer)
    assert runtime_of(resumed.decoder).scaler.scale == runtime_of(run.decoder).scaler.scale < 2.0**19
