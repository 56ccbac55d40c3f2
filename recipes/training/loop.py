"""The training loop."""

import math
import sys
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import precisionwrap as pw
from precisionwrap.errors import warn
from precisionwrap.optim.lost import LostUpdates
from recipes.data.batches import Batch, Collator, Row, count_targets, count_tokens, stream
from recipes.errors import Stopped
from recipes.job import Job
from recipes.loss.chunked import ChunkedLoss, require_isolation
from recipes.training import progress
from recipes.training.fingerprint import Fingerprint, combine
from recipes.training.optimizers import learning_rate, set_learning_rate, warmup_steps
from recipes.training.reproducible import deterministic_kernels, require_constant_buffers
from recipes.training.save_clock import SaveClock

SAMPLE_LOST_EVERY = 10
STOP_NOTICE = (
    "\nStopping as soon as the work is saved. SIGQUIT (Ctrl-\\) ends the run at once, and loses it.\n"
)


class Loop:
    def __init__(self, job: Job, model: nn.Module, loss: ChunkedLoss, optimizer: Any) -> None:
        self.job, self.model, self.loss, self.optimizer = job, model, loss, optimizer
        self.collate = Collator(job.data.pad_id, job.world, job.config.batch_size, job.data.max_width)
        self._lost = LostUpdates(model)
        self._fingerprint = Fingerprint(model) if job.config.policy.reproducible else None
        self._warned = False
        self._saved_step: int | None = None
        self._clock = SaveClock(job.config.save_minutes)

    def run(self) -> None:
        job, config, log, data = self.job, self.job.config, self.job.log, self.job.data.train
        log.say(f"\n{(table := pw.describe(self.model))}\n")
        self._probe()
        now, run_id = progress.resume(job, self.model, self.optimizer)
        end = progress.last_position(job, now)
        steps = now.step + math.ceil((end - now.position) / config.global_batch)
        if now.step == 0:
            now.held_out_before = self._held_out("before training")
        job.stop.hold(STOP_NOTICE if job.world.rank == 0 else "")
        with job.world.together():
            log.begin_steps(now.step, steps, job.folder.resume_from, table, run_id)

        self._clock.restart()
        metrics: dict[str, Any] = {}
        while now.step < steps:
            start, now.position = now.position, min(now.position + config.global_batch, end)
            now.step += 1
            rows = [data[index] for index in stream(len(data), config.seed, start, now.position)]
            metrics = self.step(rows, now.step, steps)
            metrics["epoch"] = now.position / len(data)
            if (
                _due(now.step, config.eval_every)
                and (loss := self._held_out(f"after step {now.step}")) is not None
            ):
                metrics["held_out_loss"] = loss
            log.step(metrics)
            # A job that may be started again saves its last step, so that the next attempt finds it done.
            saves_last = config.save_every or config.resume is True
            if self._clock.agreed or _due(now.step, config.save_every) or (saves_last and now.step == steps):
                self._save(now)
                job.stop.compare(job.world)
            self._stop_if_asked(now)
        log.end_steps()

        after = metrics.get("held_out_loss") or self._held_out("after training")
        self._stop_if_asked(now)
        job.folder.require_still_ours()
        with job.world.together():
            log.summarise(
                {"steps": steps, "held_out_loss_before": now.held_out_before, "held_out_loss_after": after}
            )

    def step(self, rows: Sequence[Row], step: int, steps: int) -> dict[str, Any]:
        """Train on the rows of all ranks, and give the metrics."""
        config, optimizer = self.job.config, self.optimizer
        began = time.perf_counter()
        # Before backward, in which a policy with update_in_backward already changes the weights.
        set_learning_rate(optimizer, rate := learning_rate(config, step, steps))
        sampled = step == min(warmup_steps(config, steps) + 1, steps) or _due(step, SAMPLE_LOST_EVERY)
        if sampled:
            self._lost.expect()

        with self._kernels():
            parts = self._forward_and_backward(rows, step)
            if sampled:
                self._lost.before()
            optimizer.step()
        lost = {"lost_updates": self._lost.after()} if sampled else {}
        optimizer.zero_grad()

        loss, peak_gib, weights = self._compare_with_other_ranks(parts)
        last = optimizer.last_step
        metrics = {
            "step": step,
            "loss": loss,
            "grad_norm": last.grad_norm,
            "lr": rate,
            "tokens_per_second": sum(map(count_tokens, rows)) / (time.perf_counter() - began),
            "peak_memory_gib": peak_gib,
            "skipped": last.skipped,
            **({"loss_scale": last.loss_scale} if config.policy.loss_scale else {}),
            **({} if last.skipped else lost),
            **({} if weights is None else {"fingerprint": weights}),
        }
        self._warn_if_not_learning(metrics)
        return metrics

    def _forward_and_backward(self, rows: Sequence[Row], step: int) -> list[Tensor]:
        """Run this rank's micro-batches, and give each one's part of the step's loss."""
        config, world = self.job.config, self.job.world
        # Every rank knows the step's rows, so it counts their targets without asking the others.
        batches, targets, parts = self._share(rows, config.micro_batches), count_targets(rows), []
        for index, batch in enumerate(batches):
            number = index * world.size + world.rank
            torch.manual_seed(int(np.random.SeedSequence([config.seed, step, number]).generate_state(1)[0]))
            # Under update_in_backward, no_sync is also what holds the update back, on one process too.
            with pw.no_sync(self.model, batch is not batches[-1]):
                part = self.loss(self.model, batch) * (batch.weight / targets)
                self.optimizer.backward(part, average=False)
            parts.append(part.detach().float())
        return parts

    def _compare_with_other_ranks(self, parts: list[Tensor]) -> tuple[float, float, str | None]:
        """The step's loss, the highest peak of memory in GiB, and any fingerprint of the weights.

        One collective and one read carry all of these, and the wishes to stop and to save, as the bits of int32s.
        """
        world, stop = self.job.world, self.job.stop
        mine = (stop.mine, self._clock.has_run_out(), peak_memory(world.device) / 2**30)
        state = [parts[0].new_full((), value) for value in mine]
        floats = torch.stack([*state, *parts])
        told = [floats] if self._fingerprint is None else [floats, self._fingerprint.part()]
        heard = world.stack(torch.cat([each.view(torch.int32) for each in told])).cpu().numpy()

        stops, saves, peaks, *losses = heard[:, : len(floats)].copy().view(np.float32).T
        sums = heard[:, len(floats) :].ravel().copy().view(np.int64).tolist()
        stop.agreed, self._clock.agreed = int(stops.max()), bool(saves.any())
        return _exact_sum(np.ravel(losses).tolist()), float(peaks.max()), combine(sums) if sums else None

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
        return _exact_sum(world.stack(torch.stack(sums).float()).flatten().tolist()) / count_targets(rows)

    def _share(self, rows: Sequence[Row], micro_batches: int = 0) -> list[Batch]:
        if self.job.config.policy.reproducible:
            return self.collate.share_by_number(rows, micro_batches)
        return self.collate.share(rows)

    def _kernels(self) -> AbstractContextManager[None]:
        return deterministic_kernels() if self.job.config.policy.reproducible else nullcontext()

    def _held_out(self, when: str) -> float | None:
        held_out = self.job.data.held_out
        loss = self.evaluate([held_out[index] for index in range(len(held_out))]) if len(held_out) else None
        if loss is not None:
            self.job.log.say(f"Held-out loss {when}: {loss:.4f}")
        return loss

    def _save(self, now: progress.Progress) -> None:
        if self._saved_step != now.step:
            self.job.folder.require_still_ours()
            progress.save(self.job, self.model, self.optimizer, now)
            self._saved_step = now.step
            self._clock.restart()

    def _stop_if_asked(self, now: progress.Progress) -> None:
        if number := self.job.stop.agreed:
            self._save(now)
            way_on = f"To go on, add resume=true output_dir={self.job.folder.path}"
            raise Stopped(number, f", and saved step {now.step}. {way_on}")

    def _probe(self) -> None:
        self.model.eval()
        if not self.loss.calibrate(self.model, self.collate):
            self.job.log.say("This model's head or loss is not a plain one, so its logits are held whole.")
        if self.job.config.pack:
            require_isolation(self.model, self.collate)
        self.model.train()
        if self.job.config.policy.reproducible:
            batch = self.collate([self.job.data.train[0]])
            require_constant_buffers(self.model, lambda: self.loss(self.model, batch))

    def _warn_if_not_learning(self, metrics: dict[str, Any]) -> None:
        lost = metrics.get("lost_updates", 0)
        # At the ends of a schedule, updates are meant to be small.
        if lost > 0.5 and metrics["lr"] >= self.job.config.optimizer.lr / 2 and not self._warned:
            self._warned = True
            way_out = "Use policy=bf16_sr, which keeps them in the same memory, or policy=fp32_master."
            if self.job.config.policy.param_dtype == torch.float32:
                way_out = "Even fp32 cannot hold steps this small: raise optimizer.lr."
            warn(f"Rounding lost {lost:.0%} of step {metrics['step']}'s updates: little is learnt. {way_out}")


def _exact_sum(values: list[float]) -> float:
    """The same in any order. `fsum` alone would raise where infinities of both signs meet."""
    return math.fsum(values) if all(map(math.isfinite, values)) else sum(values)


def _due(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)


def peak_memory(device: torch.device) -> int:
    """Bytes of tensors on an accelerator, or of the whole process on a CPU."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
