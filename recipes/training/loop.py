"""The training loop."""

import math
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import precisionwrap as pw
from precisionwrap.tools import ranks_of
from recipes.data.batches import Batch, Collator, Row, count_targets, count_tokens
from recipes.export.best import BestModel
from recipes.job import Job
from recipes.loss.chunked import ChunkedLoss
from recipes.loss.probes import require_isolation, without_float8
from recipes.training import progress
from recipes.training.fingerprint import Fingerprint
from recipes.training.flops import FlopCounter
from recipes.training.lost_updates import LostUpdatesWatch
from recipes.training.profiling import profiled_if_asked, require_step_to_profile
from recipes.training.report import Report, exact_sum, gather_report
from recipes.training.reproducible import deterministic_kernels, require_constant_buffers
from recipes.training.saving import Saver
from recipes.training.schedule import is_due, learning_rate, set_learning_rate

STOP_NOTICE = (
    "\nStopping as soon as the work is saved. SIGQUIT (Ctrl-\\) ends the run at once, and loses it.\n"
)


class Loop:
    """Trains a wrapped model on a job's data, from the checkpoint that it resumes to its last step.

    Every rank runs the same loop over the same rows, and takes its own share of each step's. Whatever the ranks
    do only sometimes, such as saving or stopping, they decide from values that they all have.
    """

    def __init__(self, job: Job, model: nn.Module, loss: ChunkedLoss, optimizer: Any) -> None:
        self.job, self.model, self.loss, self.optimizer = job, model, loss, optimizer
        self.collate = Collator(
            job.data.pad_id, ranks_of(model).data, job.config.batch_size, job.data.max_width
        )
        self._saver = Saver(job, model, optimizer)
        self._best = BestModel(job, model) if job.config.keep_best else None
        self._count_flops = FlopCounter(model)
        self._lost = LostUpdatesWatch(job.config, model)
        self._fingerprint = Fingerprint(model, job.world.device) if job.config.policy.reproducible else None

    def run(self) -> None:
        job = self.job
        table = pw.describe(self.model)
        job.log.say(f"\n{table}\n")
        self._probe()

        now, run_id = progress.resume(job, self.model, self.optimizer)
        end = progress.last_position(job, now)
        steps = now.step + math.ceil((end - now.position) / job.config.global_batch)
        require_step_to_profile(job, steps)
        if now.step == 0:
            now.held_out_before = self._held_out("before training")

        job.stop.hold(STOP_NOTICE if job.world.rank == 0 else "")
        with job.world.together():
            job.log.begin_steps(now.step, steps, job.folder.resume_from, table, run_id)
        self._saver.restart_clock()
        held_out = None
        while now.step < steps:
            held_out = self._advance(now, end, steps)
            self._saver.save_if_due(now, is_last=now.step == steps)
            self._saver.stop_if_asked(now)
        job.log.end_steps()

        if held_out is None:
            held_out = self._held_out("after training")
            self._offer_as_best(now.step, held_out)
        self._saver.stop_if_asked(now)
        job.folder.require_still_ours()
        summary = {
            "steps": steps,
            "held_out_loss_before": now.held_out_before,
            "held_out_loss_after": held_out,
        }
        if self._best is not None:
            summary |= self._best.summary()
        with job.world.together():
            job.log.summarise(summary)

    def _advance(self, now: progress.Progress, end: int, steps: int) -> float | None:
        """Take the next step and log it. Gives the held-out loss, if this step is one that measures it."""
        config, data = self.job.config, self.job.data.train
        start = now.position
        now.position = min(start + config.global_batch, end)
        now.step += 1
        rows = self.job.data.rows(start, now.position)

        with profiled_if_asked(self.job, now.step):
            metrics = self.step(rows, now.step, steps)
        metrics["epoch"] = now.position / len(data)
        held_out = self._held_out(f"after step {now.step}") if is_due(now.step, config.eval_every) else None
        if held_out is not None:
            metrics["held_out_loss"] = held_out
        self.job.log.step(metrics)
        self._offer_as_best(now.step, held_out)
        return held_out

    def step(self, rows: Sequence[Row], step: int, steps: int) -> dict[str, Any]:
        """Train on the rows of all ranks, and give the metrics."""
        config, optimizer = self.job.config, self.optimizer
        began = time.perf_counter()
        # Before backward, in which a policy with update_in_backward already changes the weights.
        rate = learning_rate(config, step, steps)
        set_learning_rate(optimizer, rate)

        self._lost.before_backward(step, steps)
        with self._kernels():
            losses = self._forward_and_backward(rows, step)
            self._lost.before_update()
            optimizer.step()
        lost = self._lost.after_update()
        optimizer.zero_grad()

        report = self._compare_with_other_ranks(losses)
        seconds = time.perf_counter() - began
        outcome = optimizer.last_step
        metrics = {
            "step": step,
            "loss": report.loss / config.backend.context,  # every rank of a context group has the whole
            "grad_norm": outcome.grad_norm,
            "lr": rate,
            "tokens_per_second": sum(map(count_tokens, rows)) / seconds,
            "tflops": self._count_flops(rows) / seconds / self.job.world.size / 1e12,
            "peak_memory_gib": report.peak_gib,
            "skipped": outcome.skipped,
        }
        if config.policy.loss_scale:
            metrics["loss_scale"] = outcome.loss_scale
        if lost is not None and not outcome.skipped:
            metrics["lost_updates"] = lost
            self._lost.warn_if_many(lost, step, rate)
        if report.fingerprint is not None:
            metrics["fingerprint"] = report.fingerprint
        return metrics

    def _forward_and_backward(self, rows: Sequence[Row], step: int) -> list[Tensor]:
        """Run this rank's micro-batches, and give each one's part of the step's loss."""
        config, world = self.job.config, self.job.world
        batches = self._share(rows, config.micro_batches)
        # Every rank knows the step's rows, so it counts their targets without asking the others.
        targets = count_targets(rows)
        losses = []
        for index, batch in enumerate(batches):
            # Dropout follows from the micro-batch's number, so a resumed run needs no generator's state.
            number = index * world.size + world.rank
            torch.manual_seed(int(np.random.SeedSequence([config.seed, step, number]).generate_state(1)[0]))
            # Under update_in_backward, no_sync is also what holds the update back, on one process too.
            with pw.no_sync(self.model, batch is not batches[-1]):
                loss = self.loss(self.model, batch) * (batch.weight / targets)
                self.optimizer.backward(loss, average=False)
            losses.append(loss.detach().float())
        return losses

    def _compare_with_other_ranks(self, losses: list[Tensor]) -> Report:
        stop, saver = self.job.stop, self._saver
        fingerprint = None if self._fingerprint is None else self._fingerprint.part()
        report = gather_report(self.job.world, losses, stop.mine, saver.own_clock_has_run_out(), fingerprint)
        stop.agreed, saver.time_is_up = report.stop_signal, report.save_is_due
        return report

    @torch.no_grad()
    def evaluate(self, rows: Sequence[Row]) -> float | None:
        """The mean over all the rows' targets, however unevenly they fall on ranks and batches.

        A stop signal cuts it short, with `None`: a batch system allows few seconds, and the save needs them.
        """
        world, sums = self.job.world, []
        self.model.eval()
        with self._kernels():
            for batch in self._share(rows):
                if self.job.stop.compare(world):
                    break
                sums.append(self.loss(self.model, batch) * batch.weight)
        self.model.train()
        if self.job.stop.agreed:
            return None
        everyones = ranks_of(self.model).data.stack(torch.stack(sums).float())
        return exact_sum(everyones.flatten().tolist()) / count_targets(rows)

    def _held_out(self, when: str) -> float | None:
        held_out = self.job.data.held_out
        if not len(held_out):
            return None
        loss = self.evaluate([held_out[index] for index in range(len(held_out))])
        if loss is not None:
            self.job.log.say(f"Held-out loss {when}: {loss:.4f}")
        return loss

    def _offer_as_best(self, step: int, held_out: float | None) -> None:
        if self._best is not None and held_out is not None:
            self._best.offer(step, held_out)

    def _share(self, rows: Sequence[Row], micro_batches: int = 0) -> list[Batch]:
        if self.job.config.policy.reproducible:
            return self.collate.share_by_number(rows, micro_batches)
        return self.collate.share(rows)

    def _kernels(self) -> AbstractContextManager[None]:
        return deterministic_kernels() if self.job.config.policy.reproducible else nullcontext()

    def _probe(self) -> None:
        """Run a few tokens through the model, to learn how it makes its loss and whether it suits the config."""
        self.model.eval()
        with without_float8(self.model):
            if not self.loss.calibrate(self.model, self.collate):
                self.job.log.say(
                    "This model's head or loss is not a plain one, so its logits are held whole."
                )
            if self.job.config.pack:
                require_isolation(self.model, self.collate)
        self.model.train()
        if self.job.config.policy.reproducible:
            batch = self.collate([self.job.data.train[0]])
            require_constant_buffers(self.model, lambda: self.loss(self.model, batch))
