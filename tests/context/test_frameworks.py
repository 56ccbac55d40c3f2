"""`backend.context` under Trainer and accelerate, against the stock library on as many processes as groups."""

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import precisionwrap as pw
from tests.context.cases import batch, tiny
from tests.helpers import on_ranks, rank

TRAINERS = {
    "plain": ("plain", {}),
    "sft": ("sft", {}),
    "sft packed": ("sft", {"packing": True, "max_length": 24}),
    "sft lora": ("sft_lora", {"padding_free": True, "max_length": None}),
    "dpo": ("dpo", {}),
}


def trainer_run(folder, name, backend=None):
    from tests.integrations import trainers

    kind, options = TRAINERS[name]
    trainer = trainers.build(kind, folder, **options, per_device_eval_batch_size=3, max_steps=2)
    if backend is not None:
        pw.wrap_trainer(trainer, "fp32", pw.BackendConfig(backend, context=2))
    numbers = trainers.train(trainer)
    logged = trainer.state.log_history
    numbers += [entry[key] for entry in logged for key in ("num_tokens", "entropy", "epoch") if key in entry]
    if kind == "plain":
        prediction = trainer.predict(trainer.eval_dataset)
        numbers += [*prediction.predictions.shape, float(prediction.predictions[:, :3].sum())]
        numbers.append(trainer.get_total_train_batch_size(trainer.args))
    return numbers


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["fsdp2", "ddp", "fsdp1"])
@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_on_one_group_equals_the_stock_trainer_on_one_process(ranks, tmp_path, name, backend):
    (expected,) = ranks(1)(trainer_run, tmp_path, name)
    for got in ranks(2)(trainer_run, tmp_path, name, backend):
        assert got == pytest.approx(expected, rel=1e-5, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "sft packed"])
def test_on_two_groups_it_equals_the_stock_trainer_on_two(ranks, tmp_path, name):
    expected = ranks(2)(trainer_run, tmp_path, name)[0]
    assert ranks(4)(trainer_run, tmp_path, name, "fsdp2")[0] == pytest.approx(expected, rel=1e-5, abs=1e-6)


@on_ranks("ddp")
def test_only_a_compute_loss_of_ones_own_gets_whole_logits(backend, tmp_path):
    from tests.integrations import trainers

    class Own(trainers.hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            logits = model(**inputs).logits
            return torch.nn.functional.cross_entropy(logits[:, :-1].mT, inputs["labels"][:, 1:])

    def run(cls):
        trainer = trainers.build("plain", tmp_path, cls=cls, max_steps=1, gradient_accumulation_steps=1)
        widths = []
        trainer.model.lm_head.register_forward_hook(lambda _, args, logits: widths.append(logits.shape[1]))
        pw.wrap_trainer(trainer, "fp32", pw.BackendConfig(backend, context=2))
        return trainer.train().training_loss, widths[-1]

    (loss, whole), (expected, sliced) = run(Own), run(None)
    assert loss == pytest.approx(expected, rel=1e-5) and sliced < whole


@on_ranks("ddp")
def test_trainers_that_cannot_honour_it_refuse(backend, tmp_path):
    from tests.integrations import trainers

    class Other(trainers.trl.trainer.base_trainer._BaseTrainer):
        __module__ = "trl.other"

    config = pw.BackendConfig(backend, context=2)
    refused = {
        "Other cannot honour backend.context": {"cls": Other},
        "dispatch_batches": {"accelerator_config": {"dispatch_batches": True}},
    }
    for cause, options in refused.items():
        with pytest.raises(pw.PolicyError, match=cause):
            pw.wrap_trainer(trainers.build("plain", tmp_path, **options), "fp32", config)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def script_run(backend, streams):
    """A loop as accelerate's examples have it. Gives what it logs, and the weights."""
    from tests.integrations import accelerate_scripts

    policy, config = (None, None) if backend is None else ("fp32", pw.BackendConfig(backend, context=2))
    accelerator = accelerate_scripts.accelerator_under(policy, config, gradient_accumulation_steps=2)
    model, ids = tiny(), batch(length=9, rows=16)["input_ids"].cpu()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=8)
    torch.manual_seed(rank())  # the shuffle must not depend on it
    loader = DataLoader(Stream(ids), batch_size=2) if streams else DataLoader(ids, batch_size=2, shuffle=True)
    prepared = accelerator.prepare(model, optimizer, scheduler, loader, DataLoader(ids[:7], batch_size=2))
    model, optimizer, scheduler, loader, held_out = prepared

    log = {"rates": [], "sums": [], "rows": [], "names": [], "processes": accelerator.num_processes}
    for rows in loader:
        with accelerator.accumulate(model):
            loss = model(rows, labels=rows).loss
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        log["rates"].append(scheduler.get_last_lr()[0])
        log["sums"].append(accelerator.reduce(loss.detach(), "sum").item())
    for rows in held_out:
        log["rows"] += accelerator.gather_for_metrics(rows)[:, 0].tolist()
        log["names"] += accelerator.gather_for_metrics([f"row {row}" for row in rows[:, 0].tolist()])
    with accelerator.split_between_processes(torch.arange(4, device=accelerator.device)) as mine:
        log["shared out"] = accelerator.gather(mine).tolist()
    return log, accelerate_scripts.weights(accelerator, model)


@pytest.mark.parametrize(
    ("groups", "backend", "streams"),
    [
        (1, "fsdp2", False),
        pytest.param(2, "ddp", True, marks=pytest.mark.slow),
        pytest.param(2, "fsdp1", False, marks=pytest.mark.slow),
    ],
)
def test_an_accelerate_script_sees_each_group_as_one_process(ranks, groups, backend, streams):
    expected_log, expected_weights = ranks(groups)(script_run, None, streams)[0]
    for log, weights in ranks(2 * groups)(script_run, backend, streams):
        assert log == expected_log | {"sums": pytest.approx(expected_log["sums"], rel=1e-5)}
        torch.testing.assert_close(weights, expected_weights, rtol=0, atol=1e-5)


def stream_run(backend):
    """The rows that a script gathers from each stream."""
    import datasets

    from tests.integrations import accelerate_scripts

    policy, config = (None, None) if backend is None else ("fp32", pw.BackendConfig(backend, context=2))
    accelerator = accelerate_scripts.accelerator_under(policy, config)
    files = {"files": [[0], [1, 2, 3, 4, 5, 6]]}
    from_files = datasets.IterableDataset.from_generator(rows_of, gen_kwargs=files)
    ready_batches = Stream(torch.arange(8).view(4, 2))
    loaders = DataLoader(from_files, batch_size=2), DataLoader(ready_batches, batch_size=None)
    from_files, ready_batches = accelerator.prepare(*loaders)
    seen = [accelerator.gather_for_metrics(rows["row"]).tolist() for rows in from_files]
    return seen + [accelerator.gather_for_metrics(rows).tolist() for rows in ready_batches]


def rows_of(files):
    for file in files:
        for row in file:
            yield {"row": row}


@pytest.mark.slow
def test_two_groups_read_a_stream_of_uneven_files_as_two_processes_do(ranks):
    expected = ranks(2)(stream_run, None)[0]
    assert expected[:2] == [[0, 1, 2, 3], [4, 5, 6]]
    assert ranks(4)(stream_run, "ddp") == [expected] * 4
