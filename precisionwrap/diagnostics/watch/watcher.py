"""Connects a recorder to torch, through global hooks where there are any and wrappers where there are not."""

import functools
import os
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from precisionwrap.backends import observe
from precisionwrap.diagnostics import records
from precisionwrap.diagnostics.rendezvous import OVERTIME
from precisionwrap.diagnostics.watch import internals, updates
from precisionwrap.diagnostics.watch.recorder import Optimizer, Recorder, rank_and_world
from precisionwrap.internals import versions
from precisionwrap.optim.in_backward.step import EarlyStep

Function = Callable[..., Any]


class Watcher:
    """Logs the first `steps` steps of each optimizer to `folder`, and calls `enough` when another begins.

    If some optimizer has not stepped by then, `enough` waits for it, for up to `OVERTIME` more steps.
    """

    def __init__(self, folder: Path, steps: int, enough: Callable[[], None] = lambda: None) -> None:
        self.folder, self.steps, self.enough = folder, steps, enough
        self.recorder = Recorder(self._write, self._guard)
        self.taken: Counter[Optimizer] = Counter()
        self.on = False
        self._awaited: dict[str, int] | None = None  # set once the watched steps are over
        self._steps_open = 0  # one optimizer's step may call another's, and a backward may start another
        self._backwards_open = 0
        self._in_closure = False
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        self.on = True
        guard, recorder, keep = self._guard, self.recorder, self._undo.enter_context
        keep(register_module_forward_pre_hook(guard(recorder.forward.before_call)))
        keep(register_module_forward_hook(guard(self._after_call), with_kwargs=True, always_call=True))
        keep(register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)))
        keep(register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)))
        # These hooks do nothing in compiled code, so torch's warning about them is not the user's concern.
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")

        self._wrap(torch.autograd, "backward", self._backward)
        self._wrap(torch.amp.GradScaler, "step", self._scaler_step)
        self._wrap(torch.amp.GradScaler, "get_scale", _preceded(guard(recorder.gradients.before_get_scale)))
        for scaler in observe.SCALERS:
            self._wrap(
                scaler, "scale", _preceded(guard(lambda s, *_, **__: recorder.gradients.note_scaler(s)))
            )
            self._wrap(scaler, "unscale_", _preceded(guard(lambda *_, **__: recorder.gradients.mark())))
        for owner, name in internals.CLIP_FUNCTIONS:
            self._wrap(owner, name, self._clip)
        for module in (torch.nn.utils, torch.nn.utils.clip_grad):
            self._wrap(module, "clip_grad_value_", self._clip_by_value)
        self._wrap(*observe.SHARDED_CLIP, self._sharded_clip)
        self._wrap(
            EarlyStep, "update", _preceded(guard(lambda _, *args: recorder.in_backward.before_update(*args)))
        )
        self._wrap(dist, "all_reduce", _preceded(guard(recorder.before_all_reduce)))
        for name in versions.GATHERS:
            self._wrap(dist, name, _preceded(guard(self._gather)))
        return self

    def __exit__(self, *error: object) -> None:
        if (taken := max(self.taken.values(), default=0)) < self.steps:
            self._note(self.recorder.abandon, taken + 1)
        self.on = False
        self._undo.close()

    @torch.compiler.disable
    def _note(self, function: Function, /, *args: Any, **kwargs: Any) -> None:
        """An error of ours ends the watching and is reported. It never reaches the script."""
        if not self.on or observe.is_capturing():
            return
        try:
            function(*args, **kwargs)
        except Exception:
            self.on = False
            self._write(records.Failure(rank_and_world()[0], traceback.format_exc()))

    def _guard(self, function: Function) -> Function:
        """`function` as a hook that compiled code may call."""

        def hook(*args: Any, **kwargs: Any) -> None:
            # A break in a compiled graph would change its fusions, and with them its rounding.
            if not torch.compiler.is_compiling():
                self._note(function, *args, **kwargs)

        return hook

    def _write(self, entry: records.Entry) -> None:
        records.append(self.folder / f"rank{entry.rank}-{os.getpid()}.jsonl", entry)

    def _wrap(self, owner: Any, name: str, around: Function) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            return around(original, *args, **kwargs)

        setattr(owner, name, wrapper)
        self._undo.callback(setattr, owner, name, original)

    def _after_call(self, module: torch.nn.Module, args: Any, *rest: Any) -> None:
        kwargs, output = rest if len(rest) == 2 else ({}, None)  # torch leaves kwargs out after an error
        self.recorder.forward.after_call(self.recorder.record, module, args, kwargs, output)

    def _backward(self, original: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._backwards_open:
            return original(tensors, *args, **kwargs)
        if not self._in_closure:
            self._steps_open = 0  # in case a step raised, and the script went on
        self._note(self.recorder.before_backward)
        self._backwards_open += 1
        try:
            result = original(tensors, *args, **kwargs)
        finally:
            self._backwards_open -= 1
        self._note(self.recorder.after_backward, tensors)
        return result

    def _clip(
        self,
        original: Function,
        parameters: Any,
        max_norm: float,
        total_norm: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        parameters = list(parameters) if isinstance(parameters, Iterator) else parameters
        self._note(self.recorder.gradients.mark)
        original(parameters, max_norm, total_norm, *args, **kwargs)
        listed = [parameters] if isinstance(parameters, Tensor) else parameters
        self._note(self.recorder.gradients.after_clip, listed, max_norm, total_norm)

    def _clip_by_value(
        self, original: Function, parameters: Any, clip_value: float, *args: Any, **kwargs: Any
    ) -> None:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self._note(self.recorder.gradients.before_clip_by_value, parameters)
        original(parameters, clip_value, *args, **kwargs)
        self._note(self.recorder.gradients.after_clip, parameters, clip_value, None, by_value=True)

    def _sharded_clip(
        self, original: Function, model: Any, max_norm: float, *args: Any, **kwargs: Any
    ) -> Any:
        self._note(self.recorder.gradients.mark)
        norm = original(model, max_norm, *args, **kwargs)
        self._note(self.recorder.gradients.after_clip, [], max_norm, None)
        return norm

    def _gather(self, *args: Any, **kwargs: Any) -> None:
        named = [
            kwargs[key] for key in ("tensor_list", "output_tensor", "tensor", "input_tensor") if key in kwargs
        ]
        self.recorder.gathers.before_gather(*(*args, *named)[:2])

    def _scaler_step(self, original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A step that the scaler skips still counts, so that all ranks and runs number their steps alike."""
        before = self.taken.total()
        result = original(scaler, optimizer, *args, **kwargs)
        if self.taken.total() == before and not self._steps_open:
            self._before_step(optimizer, (), {})
            self._after_step(optimizer, (), {})
        return result

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        self._steps_open += 1
        if self._steps_open > 1:
            return None
        self.taken[optimizer] += 1
        if max(self.taken.values()) > self.steps and self._is_done(optimizer):
            self.enough()
        sample = functools.partial(self._note, self.recorder.before_step, optimizer, self.taken[optimizer])
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if not callable(closure):
            sample()
            return None
        # With a closure, as under Lightning, the gradients are made inside the step.
        watched = self._then(closure, sample)
        return (
            (args, {**kwargs, "closure": watched})
            if "closure" in kwargs
            else ((args[0], watched, *args[2:]), kwargs)
        )

    def _is_done(self, optimizer: Optimizer) -> bool:
        """Called for each step after the watched ones. Only time tells a rare step from a forgotten one."""
        rank, taken = rank_and_world()[0], max(self.taken.values())
        if self._awaited is None:
            self._awaited = {}
            self._note(self._await_idle_weights)
            self.on = False
        held = updates.groups_of(optimizer)
        if stepping := [name for name, param in self._awaited.items() if param in held]:
            self._awaited = {name: param for name, param in self._awaited.items() if param not in held}
            self._write(records.Idle(rank, stepping, first_step=taken))
        return not self._awaited or taken > self.steps + OVERTIME

    def _await_idle_weights(self) -> None:
        self._awaited = self.recorder.idle_weights()
        if self._awaited:
            self._write(records.Idle(rank_and_world()[0], list(self._awaited)))

    def _then(self, closure: Function, sample: Function) -> Function:
        pending = [sample]

        def watched(*args: Any, **kwargs: Any) -> Any:
            self._in_closure = True
            try:
                loss = closure(*args, **kwargs)
            finally:
                self._in_closure = False
            if pending:  # a line search calls it again, on weights that have moved
                pending.pop()()
            return loss

        return watched

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._steps_open = max(self._steps_open - 1, 0)
        if not self._steps_open and self.recorder.record.step:
            self._note(self.recorder.after_step, optimizer)


def _preceded(note: Function) -> Function:
    def around(original: Function, *args: Any, **kwargs: Any) -> Any:
        note(*args, **kwargs)
        return original(*args, **kwargs)

    return around
