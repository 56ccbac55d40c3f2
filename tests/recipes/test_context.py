"""The recipes with `backend.context`, against the same job on one process."""

import numpy as np
import pytest

from tests.recipes.reference import PLAIN
from tests.recipes.runs import run, run_all

JOB = f"{PLAIN} batch_size=2 max_steps=3"
KINDS = {
    "padded": "",
    "packed": "pack=true max_seq_len=96 activations=selective",
    "lora": "pack=true max_seq_len=96 activations=recompute",
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("context")


@pytest.fixture(scope="module")
def split_runs(ranks, root, base):
    jobs = {
        kind: f"{base} {JOB} {KINDS[kind]} backend={backend} backend.context=2 save_every=2"
        for kind, backend in zip(KINDS, ("fsdp2", "ddp", "fsdp1"), strict=True)
    }
    return ranks(2)(run_all, root, jobs)[0]


def assert_same_numbers(got, expected, steps=slice(None)):
    assert got.summary["held_out_loss_after"] == pytest.approx(
        expected.summary["held_out_loss_after"], rel=1e-5
    )
    for column in ("loss", "grad_norm"):
        np.testing.assert_allclose(got.column(column)[steps], expected.column(column)[steps], rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_two_ranks_that_share_each_row_equal_one_process(split_runs, base, tmp_path, kind):
    recipe = "lora_finetune" if kind == "lora" else "full_finetune"
    assert_same_numbers(split_runs[kind], run(tmp_path / "one", f"{base} {JOB} {KINDS[kind]}", recipe))
    assert "2 ranks share each sequence" in split_runs[kind].output


def test_a_checkpoint_resumes_with_another_context(split_runs, base, tmp_path):
    resumed = run(
        tmp_path / "one", f"{base} {JOB} resume={split_runs['padded'].folder}/checkpoints/step-000002"
    )
    assert_same_numbers(resumed, split_runs["padded"], steps=slice(-1, None))


@pytest.mark.slow
def test_two_groups_share_out_a_steps_rows(ranks, root, base, tmp_path):
    job = f"{base} {JOB} {KINDS['packed']} sample_tokens=0"
    runs = ranks(4)(run_all, root, {"groups": f"{job} backend.context=2 replicas=2"})[0]
    assert_same_numbers(runs["groups"], run(tmp_path / "one", f"{job} grad_accum=2"))


def test_a_dry_run_counts_a_groups_rows_once_and_probes_the_model(offline, base):
    arguments = f"{base} dry_run=true nproc=8 batch_size=3 grad_accum=1"
    assert "A step takes 12 rows" in run(None, f"{arguments} backend.context=2").output
    assert "only 2 query heads" in run(None, f"{arguments} backend.context=4").error
