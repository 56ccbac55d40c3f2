"""The recipes on real ranks. A group of ranks runs all its jobs once, and the tests read the results."""

import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import precisionwrap as pw
from tests.recipes import reference
from tests.recipes.conftest import PAIRS, save_model, write_pairs
from tests.recipes.reference import PLAIN, STEPS, assert_follows
from tests.recipes.runs import assert_same_weights, run, run_all

BACKENDS = ["ddp", "fsdp1", "fsdp2"]
FSDPS = BACKENDS[1:]
LAYOUTS = {
    **{backend: f"backend={backend} batch_size=1 grad_accum=2" for backend in BACKENDS},
    **{f"{b}-zero2": f"backend={b} backend.shard=zero2 batch_size=2 activations=recompute" for b in FSDPS},
}
UNEVEN = "policy=fp32 epochs=1 batch_size=11 max_seq_len=60"  # the last step has one row, for two ranks


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def untied(root):
    return save_model(root / "untied")


@pytest.fixture(scope="module")
def both(ranks, root, base, untied):
    experts = save_model(root / "mixtral", "mixtral", num_local_experts=2)
    pickled = shutil.copytree(
        experts, root / "pickled-mixtral", ignore=shutil.ignore_patterns("*.safetensors")
    )
    torch.save(load_file(experts / "model.safetensors"), pickled / "pytorch_model.bin")
    wide = save_model(
        root / "wide", hidden_size=64, intermediate_size=128
    )  # torchao quantises tensors of 4,096 elements or more
    write_pairs(root / "0.jsonl", PAIRS)
    write_pairs(root / "1.jsonl", PAIRS[::-1])
    jobs = {name: f"{PLAIN} {layout}" for name, layout in LAYOUTS.items()}
    for backend in BACKENDS:
        jobs[f"mixed-{backend}"] = f"backend={backend} max_steps=2 policy.clip.max_norm=null"
        jobs[f"lora-{backend}"] = f"backend={backend} max_steps=3 policy.clip.max_norm=null save_every=2"
        jobs[f"mixed-{backend}-selective"] = f"{jobs[f'mixed-{backend}']} activations=selective"
    for backend in FSDPS:
        jobs[f"8bit-{backend}"] = f"backend={backend} max_steps=3 optimizer=adamw_8bit model.name={wide}"
        jobs[f"head-{backend}"] = f"{PLAIN} {LAYOUTS[backend]} model.name={untied} backend.units=[lm_head]"
    lean = "policy=bf16_lean max_steps=2 batch_size=1 grad_accum=2"
    jobs |= {
        "lean": lean,
        "lean-late": f"{lean} policy.update_in_backward=false",
        "4bit": f"max_steps=3 optimizer=adamw_4bit model.name={wide}",
        "uneven": f"{UNEVEN} grad_accum=2",
        "experts": f"max_steps=2 model.name={experts}",
        "pickled": f"max_steps=2 model.name={pickled}",
        "saved": f"{PLAIN} batch_size=2 save_every=2",
        "lora-resumed": f"max_steps=3 policy.clip.max_norm=null resume={root}/lora-fsdp2/checkpoints/step-000002",
        "other-data": f"dataset.path={root}/RANK.jsonl",
        "one-lacks-data": f"dataset.path={root}/RANK.jsonl dataset.held_out_path={root}/RANKRANK.jsonl",
    }
    write_pairs(root / "00.jsonl", PAIRS)
    return ranks(2)(
        run_all,
        root,
        {
            name: f"{base} sample_tokens={2 * name.startswith(('mixed', 'lora'))} {arguments}"
            for name, arguments in jobs.items()
        },
    )


@pytest.fixture(scope="module")
def runs(both):
    return both[0]


@pytest.fixture(scope="module")
def expected(pretrained):
    return reference.train(pretrained, STEPS)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks_follow_plain_torch_token_for_token(runs, expected, layout):
    """huggingface/transformers#34242: rows have from 2 to 18 targets, so a mean of means is far off."""
    assert_follows(runs[layout], expected)


def test_only_rank_0_speaks(both):
    assert "LlamaForCausalLM on fsdp2" in both[0]["fsdp2"].output
    assert both[1]["fsdp2"].output.strip() == ""


@pytest.mark.parametrize("kind", ["mixed", "lora"])
def test_weights_read_into_shards_train_as_whole_ones_do(runs, kind):
    for backend in FSDPS:
        done = runs[f"{kind}-{backend}"]
        assert "loads them whole" not in done.output
        assert_same_weights(done, runs[f"{kind}-ddp"])
        assert done.summary["held_out_loss_after"] < done.summary["held_out_loss_before"]
    assert "dithered" in runs["mixed-fsdp2"].output


@pytest.mark.parametrize("backend", BACKENDS)
def test_selective_recomputation_changes_no_bit(runs, backend):
    assert_same_weights(runs[f"mixed-{backend}-selective"], runs[f"mixed-{backend}"])


def test_shards_are_updated_in_backward_as_they_are_after_it(runs):
    assert_same_weights(runs["lean"], runs["lean-late"])


def test_experts_are_read_into_shards_and_leave_under_their_published_names(runs, root):
    done, published = runs["experts"], load_file(root / "mixtral" / "model.safetensors")
    assert "loads them whole" not in done.output
    assert done.summary["held_out_loss_after"] < done.summary["held_out_loss_before"]
    torch.testing.assert_close(
        done.weights, published, check_dtype=False, rtol=0, atol=0.01
    )  # two steps of 3e-3


def test_weights_in_another_format_are_loaded_whole(runs):
    assert "each rank loads them whole" in runs["pickled"].output
    assert_same_weights(runs["pickled"], runs["experts"])


@pytest.mark.parametrize("backend", FSDPS)
def test_the_chunked_head_may_be_a_unit_of_its_own(runs, untied, backend):
    assert_follows(runs[f"head-{backend}"], reference.train(untied, STEPS))


def test_a_rank_with_no_row_left_changes_nothing(tmp_path, base, runs):
    alone = run(tmp_path, f"{base} {UNEVEN} batch_size=44")
    for key in ("loss", "grad_norm"):
        assert runs["uneven"].column(key) == pytest.approx(alone.column(key), abs=1e-4)
    assert len(alone.column("step")) == 2


@pytest.mark.parametrize("name", [*(f"8bit-{backend}" for backend in FSDPS), "4bit"])
def test_torchaos_optimizers_learn(runs, name):
    assert runs[name].summary["held_out_loss_after"] < runs[name].summary["held_out_loss_before"] - 0.3


def watch_wrapping(root, arguments):
    """Whether the model reached wrap_model empty, and this rank's weights at the end."""
    seen, wrap_model = [], pw.wrap_model

    def watched(model, *args, **kwargs):
        seen.append(all(param.is_meta for param in model.parameters()))
        seen.append(wrap_model(model, *args, **kwargs))
        return seen[-1]

    with mock.patch.object(pw, "wrap_model", watched):
        assert run_all(root, {"run": arguments})["run"].error is None
    return seen[0], None if seen[0] else [param.detach().cpu() for param in seen[1].parameters()]


@pytest.mark.parametrize("backend", FSDPS)
def test_no_rank_loads_a_sharded_model_whole(ranks, tmp_path, base, backend):
    for empty, _ in ranks(2)(
        watch_wrapping, tmp_path, f"{base} backend={backend} max_steps=1 sample_tokens=0"
    ):
        assert empty


@pytest.mark.parametrize("optimizer", ["adamw_8bit", "adamw_4bit"])
def test_torchaos_optimizers_keep_replicas_identical(ranks, tmp_path, data, optimizer):
    arguments = (
        f"model=tiny dataset.path={data} backend=ddp max_steps=2 sample_tokens=0 optimizer={optimizer}"
    )
    (_, first), (_, second) = ranks(2)(watch_wrapping, tmp_path, arguments)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_one_process_resumes_what_two_saved(tmp_path, base, runs, expected):
    checkpoint = runs["saved"].folder / "checkpoints" / "step-000002"
    assert_follows(run(tmp_path, f"{base} {PLAIN} resume={checkpoint}"), expected)


def test_sharded_adapters_resume_exactly(runs):
    assert_same_weights(runs["lora-resumed"], runs["lora-fsdp2"])


def test_one_ranks_mistake_ends_all(both):
    for runs in both:
        assert "Ranks 0 and 1 differ in the data" in runs["other-data"].error
        assert "11.jsonl: there is no such file" in runs["one-lacks-data"].error


@pytest.mark.slow
def test_hybrid_sharding(ranks, tmp_path, base, expected):
    jobs = {backend: f"{base} {PLAIN} backend={backend} replicas=2 batch_size=1" for backend in FSDPS}
    for done in ranks(4)(run_all, tmp_path, jobs)[0].values():
        assert "mesh 2 x 2" in done.output
        assert_follows(done, expected)
