"""`wrap_trainer`, against the stock trainers of transformers and trl."""

import importlib.metadata
import shutil
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf

import precisionwrap as pw
from precisionwrap.runtime.runtime import runtime_of
from tests.helpers import (
    DEVICE,
    DISTRIBUTED,
    SHARDED,
    assert_identical,
    distance,
    on_ranks,
    rank,
    world_size,
)

GROUPS = (("single", 1), ("all", 2))


def backends(backend):
    return DISTRIBUTED if backend == "all" else [backend]


def helpers():
    """Imported in the ranks only, since trl takes seconds to import."""
    from tests.integrations import trainers

    return trainers


def run(kind, folder, policy, backend, resume=None, **options):
    trainer = pw.wrap_trainer(helpers().build(kind, folder, **options), policy, backend)
    return trainer, helpers().train(trainer, resume_from_checkpoint=resume and str(resume))


@pytest.mark.sweep
@on_ranks(*GROUPS, kind=["plain", "sft", "sft_lora", "dpo", "dpo_lora"])
def test_under_fp32_it_equals_the_stock_trainer(backend, kind, tmp_path):
    expected = helpers().train(helpers().build(kind, tmp_path, gradient_checkpointing=True))
    assert len(expected) == 7 and expected[1] != expected[5]
    for each in backends(backend):
        with warnings.catch_warnings(action="error", category=pw.PrecisionWarning):
            trainer, got = run(kind, tmp_path, "fp32", each, gradient_checkpointing=True, bf16=True)
        assert got == pytest.approx(expected, rel=1e-4, abs=1e-6)
        assert f"on {each}" in pw.describe(trainer.model)


@pytest.mark.slow
@on_ranks(*GROUPS)
def test_grpo_equals_the_stock_trainer(backend, tmp_path):
    net = helpers().model()
    if rank() == 0:
        net.save_pretrained(tmp_path / "base")
    dist.barrier()
    options = {"net": str(tmp_path / "base"), "beta": 0.1, "max_steps": 2}
    expected = helpers().train(helpers().build("grpo", tmp_path, **options))
    for each in backends(backend):
        assert run("grpo", tmp_path, "fp32", each, **options)[1] == pytest.approx(
            expected, rel=1e-3, abs=1e-5
        )
    # The same seed draws the same completions in bf16, so the first gradient's norm differs only by rounding.
    _, in_bf16 = run("grpo", tmp_path, "bf16_sr", backends(backend)[-1], **options)
    assert in_bf16[1] == pytest.approx(expected[1], rel=0.03) and in_bf16[1] != expected[1]


@pytest.mark.sweep
@on_ranks(*GROUPS, setting=[("sft", "bf16_sr"), ("plain", "fp16_master")])
def test_a_resumed_run_is_bit_identical_and_resumes_on_another_backend(backend, setting, tmp_path):
    kind, policy = setting
    policy = pw.load_policy(policy, **({"loss_scale": {"init": 2.0**18}} if policy == "fp16_master" else {}))
    options = {"max_steps": 5, "save_strategy": "steps", "save_steps": 3}
    for each in backends(backend):
        whole, history = run(kind, tmp_path / each, policy, each, **options)
        weights = pw.full_state_dict(whole.model)
        resumed, again = run(
            kind, tmp_path / "again", policy, each, tmp_path / each / "checkpoint-3", **options
        )
        assert_identical(pw.full_state_dict(resumed.model), weights)
        assert str(again) == str(history)
    moved, _ = run(kind, tmp_path / "moved", policy, "ddp", tmp_path / each / "checkpoint-3", **options)
    assert distance(pw.full_state_dict(moved.model), weights) < 5e-3


@pytest.mark.sweep
@on_ranks(setting=[("plain", False), ("sft_lora", True)])
def test_checkpoints_rotate_load_with_from_pretrained_and_give_the_best_model(backend, setting, tmp_path):
    kind, only_model = setting

    class Watch(hf.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            saved[state.global_step] = pw.full_state_dict(model)

    saved, metric = {}, {"metric_for_best_model": "step_score", "greater_is_better": False}
    trainer = helpers().build(
        kind, tmp_path, max_steps=4, save_strategy="steps", save_steps=1, eval_strategy="steps", eval_steps=1,
        save_total_limit=2, load_best_model_at_end=True, save_only_model=only_model, **metric,
    )  # fmt: skip
    own = trainer.evaluate
    trainer.evaluate = lambda *a, **k: own(*a, **k) | {"eval_step_score": abs(trainer.state.global_step - 2)}
    trainer.add_callback(Watch())
    pw.wrap_trainer(trainer, "bf16_sr", backend).train()
    trainer.save_model(tmp_path / "final")
    dist.barrier()
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]
    assert_identical(pw.full_state_dict(trainer.model), saved[2])
    assert distance(saved[4], saved[2]) > 0
    for name, step in (("checkpoint-4", 4), ("final", 2)):
        if kind == "plain":
            loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.float32)
        else:
            loaded = peft.PeftModel.from_pretrained(helpers().model(torch.bfloat16), tmp_path / name)
        trained = {key: weight for key, weight in saved[step].items() if kind == "plain" or "lora" in key}
        assert distance({key: loaded.state_dict()[key] for key in trained}, trained) == 0
        assert len(hf.AutoTokenizer.from_pretrained(tmp_path / name)) == len(helpers().WORDS)
    if backend in SHARDED:
        with pytest.raises(pw.PolicyError, match="trainer.save_model"):
            trainer.model.save_pretrained(tmp_path / "shards")
        assert_identical(trainer.model.to(DEVICE).state_dict(), saved[2])
        with pytest.raises(pw.PolicyError, match="only shards"):
            (trainer.model.model.state_dict if kind == "plain" else trainer.model.merge_and_unload)()


@on_ranks(*GROUPS, name=["AdamW", "Adagrad"])
def test_a_scripts_own_optimizer_and_schedule(backend, name, tmp_path):
    def build():
        net = helpers().model().to(DEVICE)
        groups = [
            {"params": [p for p in net.parameters() if (p.ndim > 1) == wide], "weight_decay": 0.5 * wide}
            for wide in (True, False)
        ]
        optimizer = getattr(torch.optim, name)(groups, lr=1e-2, eps=1e-4)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return helpers().build(
            "plain", tmp_path, net=net, trainer_options={"optimizers": (optimizer, schedule)}
        )

    expected = helpers().train(build())
    for each in backends(backend):
        assert helpers().train(pw.wrap_trainer(build(), "fp32", each)) == pytest.approx(expected, rel=1e-4)


@on_ranks(*GROUPS)
def test_subclasses_model_init_prediction_and_generation(backend, tmp_path):
    class ByShape(hf.Trainer):
        def get_decay_parameter_names(self, model):
            return [name for name, param in model.named_parameters() if param.ndim > 1]

    def outcome(wrap):
        trainer = helpers().build(
            "plain",
            tmp_path,
            cls=ByShape,
            weight_decay=5.0,
            trainer_options={"model": None, "model_init": lambda: helpers().model()},
        )
        trainer = wrap(trainer)
        before, history = trainer.evaluate()["eval_loss"], helpers().train(trainer)
        logits = trainer.predict(trainer.eval_dataset).predictions
        prompt = torch.tensor([[5, 6 + rank()]], device=DEVICE)
        return [
            before,
            *history,
            *logits[:, 0, 0],
            *trainer.model.generate(prompt, max_new_tokens=4)[0].tolist(),
        ]

    expected = outcome(lambda trainer: trainer)
    for each in backends(backend):
        got = outcome(lambda trainer, each=each: pw.wrap_trainer(trainer, "fp32", each))
        assert got[:-6] == pytest.approx(expected[:-6], rel=1e-3, abs=1e-5) and got[-6:] == expected[-6:]


@on_ranks("single", "fsdp2", precompute=[False, True])
def test_the_reference_is_under_the_same_policy(backend, precompute, tmp_path):
    options = {
        "bf16": True,
        "precompute_ref_log_probs": precompute,
        "max_steps": 1,
        "precompute_ref_batch_size": 1,
    }
    options |= {"per_device_train_batch_size": 1}
    trainer, _ = run("dpo", tmp_path, "bf16_sr", backend, **options)
    assert runtime_of(trainer.ref_model).policy.update == "stochastic"
    assert trainer.state.log_history[0]["rewards/chosen"] == pytest.approx(0, abs=1e-6)


@on_ranks("single")
def test_every_preset_trains(tmp_path):
    for preset in (
        "fp32_master",
        "bf16_autocast",
        "bf16_pure",
        "bf16_8bit",
        pw.load_policy("fp8", float8={"emulate": True}),
    ):
        _, history = run("sft", tmp_path, preset, "auto", max_steps=2)
        assert history == pytest.approx(run("sft", tmp_path, "fp32", "auto", max_steps=2)[1], rel=0.1)


@on_ranks("single", "fsdp1")
def test_a_model_that_trl_widens_is_dithered_and_one_that_is_fp32_is_not(backend, tmp_path):
    for dtype in (torch.bfloat16, torch.float32):
        plain = helpers().model(dtype)
        if rank() == 0:
            plain.save_pretrained(tmp_path / str(dtype))
        dist.barrier()
        trainer, _ = run(
            "sft",
            tmp_path,
            "fp32_master",
            backend,
            net=str(tmp_path / str(dtype)),
            learning_rate=0.0,
            max_steps=1,
        )
        got, expected = pw.full_state_dict(trainer.model)["lm_head.weight"], plain.lm_head.weight.detach()
        assert torch.equal(got.to(dtype), expected) and torch.equal(got, expected.float()) == (
            dtype == torch.float32
        )


@on_ranks("fsdp2")
def test_only_rank_0_needs_the_weights(backend, tmp_path):
    net = helpers().model()
    options = {"net": net if rank() == 0 else net.to("meta"), "stay_on_host": True}
    assert (
        run("sft", tmp_path, "fp32_master", backend, **options)[1]
        == run("sft", tmp_path, "fp32_master", backend)[1]
    )


@on_ranks(
    "single",
    limits=[
        (1.0, 0.25, 0.25),
        (0.25, "auto", 0.25),
        (0.0, "auto", None),
        (1.0, "auto", 1.0),
        (1.0, None, None),
        (0.25, 0.25, 0.25),
    ],
)
def test_the_limit_that_was_changed_holds(limits, tmp_path):
    theirs, ours, expected = limits
    options = {"optim": "sgd", "learning_rate": 1.0, "max_steps": 2, "warmup_steps": 0}
    _, got = run(
        "plain",
        tmp_path,
        pw.load_policy("fp32", clip={"max_norm": ours}),
        "auto",
        max_grad_norm=theirs,
        **options,
    )
    stock = helpers().build("plain", tmp_path, max_grad_norm=expected or 0.0, **options)
    assert got == pytest.approx(helpers().train(stock), rel=1e-4) and got[1] > 1


@on_ranks("single")
def test_a_null_limit_replaces_the_default_under_update_in_backward_too(tmp_path):
    policy = pw.load_policy("fp32", clip={"max_norm": None}, update_in_backward=True)
    options = {"optim": "sgd", "learning_rate": 1.0, "max_steps": 2, "warmup_steps": 0}
    with warnings.catch_warnings(action="error", category=pw.PrecisionWarning):
        _, got = run("plain", tmp_path, policy, "auto", max_grad_norm=1.0, **options)
    stock = helpers().build("plain", tmp_path, max_grad_norm=0.0, **options)
    assert got == pytest.approx(helpers().train(stock), rel=1e-4) and got[1] > 1
    with pytest.raises(pw.PolicyError, match="Set max_grad_norm=0, and clip.max_growth"):
        run("plain", tmp_path, policy, "auto", max_grad_norm=0.5)


@on_ranks("single", "ddp")
def test_a_checkpoint_from_a_run_without_a_policy_resumes(backend, tmp_path):
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    expected = helpers().train(helpers().build("plain", tmp_path, **options))
    _, got = run("plain", tmp_path / "on", "fp32", backend, tmp_path / "checkpoint-2", **options)
    assert got == pytest.approx(expected, rel=1e-4)
    _, sharded = run("plain", tmp_path / "sharded", "fp32", "fsdp2", tmp_path / "checkpoint-2", **options)
    assert sharded == pytest.approx(expected, rel=1e-4)
    if rank() == 0:
        for file in (tmp_path / "on" / "checkpoint-4").glob("rng_state*"):
            file.rename(file.with_name(f"old_{file.name}"))
    dist.barrier()
    resumed, _ = run(
        "plain", tmp_path / "more", "fp32", backend, tmp_path / "on" / "checkpoint-4", max_steps=5
    )
    assert {int(state["step"]) for state in resumed.optimizer.state.values()} == {5}
    if rank() == 0:
        for file in (tmp_path / "on" / "checkpoint-4").glob("old_*"):
            file.rename(file.with_name(file.name.removeprefix("old_")))
        shutil.rmtree(tmp_path / "on" / "checkpoint-4" / "precisionwrap")
    dist.barrier()
    with pytest.raises(pw.CheckpointError, match="lost its precisionwrap folder"):
        run("plain", tmp_path / "on", "fp32", backend, tmp_path / "on" / "checkpoint-4", **options)


@on_ranks("fsdp2")
def test_what_cannot_be_honoured_is_refused(backend, tmp_path):
    def wrap(policy="fp32", **changes):
        trainer = helpers().build("plain", tmp_path)
        vars(trainer.args).update(changes)
        return pw.wrap_trainer(trainer, policy, backend)

    assert world_size() == 2
    for attempt, message in [
        (
            lambda: wrap(pw.Policy(clip={"max_norm": 2.0})),
            "max_grad_norm is 0.5, but the policy's clip.max_norm is 2.0",
        ),
        (lambda: wrap(fsdp=True), 'fsdp is set.*backend="fsdp2"'),
        (lambda: wrap(deepspeed="zero3.json"), "deepspeed is set"),
        (lambda: wrap(bf16_full_eval=True), "bf16_full_eval"),
        (lambda: wrap("fp33"), "neither a preset nor a file"),
        (lambda: pw.wrap_trainer(wrap(), "fp32"), "under a policy already"),
        (lambda: pw.wrap_trainer(object(), "fp32"), "Pass a transformers.Trainer"),
    ]:
        with pytest.raises(pw.PolicyError, match=message):
            attempt()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(hf.Trainer, "_load_best_model")
        version = importlib.metadata.version("transformers")
        with pytest.raises(
            pw.PolicyError, match=f"transformers {version}, whose Trainer has no _load_best_model"
        ):
            wrap()


@on_ranks(*GROUPS)
def test_a_reference_model_starts_with_the_values_that_the_trained_one_sees(backend, tmp_path):
    ids = torch.arange(3, 11)[None]
    for policy, dtype in [
        ("bf16_sr", torch.float32),
        ("bf16_master24", torch.float32),
        ("bf16_autocast", torch.bfloat16),
    ]:
        trainer = helpers().build("dpo", tmp_path, net=helpers().model(dtype))
        pw.wrap_trainer(trainer, policy, backends(backend)[-1]).evaluate()
        with torch.no_grad():
            assert torch.equal(trainer.model(ids).logits, trainer.ref_model(ids).logits), policy


@on_ranks(*GROUPS)
def test_updates_in_backward_give_the_same_run(backend, tmp_path):
    is_renamed = hasattr(hf.TrainingArguments, "activation_checkpointing")
    options = {"max_grad_norm": 1.0, f"{'activation' if is_renamed else 'gradient'}_checkpointing": True}
    for each in backends(backend):
        (early, history), (late, expected) = (
            run("sft", tmp_path, pw.load_policy("bf16_lean", update_in_backward=on), each, **options)
            for on in (True, False)
        )
        assert history == pytest.approx(expected, rel=1e-6)
        assert_identical(pw.full_state_dict(early.model), pw.full_state_dict(late.model))
    if backend == "single":
        with pytest.warns(pw.PrecisionWarning, match="clip.max_growth stands in"):
            pw.wrap_trainer(helpers().build("plain", tmp_path, max_grad_norm=1.0), "bf16_lean")
    with pytest.raises(pw.PolicyError, match="max_grad_norm is 0.25, but the policy's clip.max_norm is 1.0"):
        run("plain", tmp_path, pw.Policy(clip={"max_norm": 1.0}), each, max_grad_norm=0.25)
    with pytest.raises(pw.PolicyError, match="Set max_grad_norm=0"):
        run("plain", tmp_path, "bf16_lean", each, max_grad_norm=0.5)
    with pytest.raises(pw.PolicyError, match="cannot honour reproducible"):
        run("plain", tmp_path, pw.Policy(reproducible=True), each)
