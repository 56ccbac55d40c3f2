"""Whether a model's sequence can be split, found by trying it on a few tokens. No architecture is named here.

It runs on one process, with stand-ins for the weights and an attention that keeps the tokens apart:

1. The whole sequence shows which of each block's arguments hold a value for each token.
2. One token is made NaN, which survives any weight. It must reach no other token.
3. The sequence is run in two slices, one after the other, and must give what it gave whole.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from precisionwrap.context import interface
from precisionwrap.context.attention import Heads, SplitMask, check_attention
from precisionwrap.context.layout import Layout, Path, map_with_paths, positional_names
from precisionwrap.context.masks import Request
from precisionwrap.context.pieces import Attention
from precisionwrap.context.split import Split
from precisionwrap.context.stand_ins import StandIns
from precisionwrap.context.trade import Traders
from precisionwrap.errors import PolicyError
from precisionwrap.internals import modules
from precisionwrap.internals.nested import Arguments, tensors_in
from precisionwrap.model_libraries import peft
from precisionwrap.ranks.group import Group

_ROWS, _POISONED = 2, 3
_TOLERANCE = 1e-3  # of a tensor's largest value. Rounding gives 1e-6, and a fault about 1.


class _Unsplittable(Exception):
    """Says what the model does that a split cannot follow."""


def find_layout(root: nn.Module, ranks: int, device: torch.device) -> Layout:
    """Where to split the model over `ranks`, or an error. It leaves the model as it is."""
    try:
        layout = _outline(root)
        stand_ins = StandIns(root, device)
        with stand_ins.in_place():
            _Probe(layout, ranks, stand_ins, device).run(root)
    except PolicyError:
        raise
    except Exception as error:
        raise PolicyError(
            f"backend.context is {ranks}, but the sequence of {type(modules.unwrapped(root)).__name__} cannot be "
            f"split: {_cause_of(error)}. Use context=1, and activation checkpointing to save memory."
        ) from error
    # A module of the user's own around the model has not been tried, and may read the logits.
    outermost: Any = modules.unwrapped(root)
    if peft.is_its_model(outermost):
        outermost = outermost.get_base_model()
    layout.may_cut_logits = outermost is layout.model
    return layout


def _cause_of(error: Exception) -> str:
    if isinstance(error, _Unsplittable):
        return str(error)
    first_line = str(error).partition("\n")[0]
    if _TrialMask.__name__ in first_line:
        return "it computes with its mask outside transformers' attention interface"
    return f"a trial on a few tokens fails with {type(error).__name__}: {first_line.rstrip('.')}"


def _outline(root: nn.Module) -> Layout:
    from transformers import PreTrainedModel

    models = list(_outermost(root, lambda module: isinstance(module, PreTrainedModel)))
    if len(models) != 1:
        raise _Unsplittable(f"it must hold one of transformers' models, and holds {len(models)}")
    if peft.activates_by_position(root):
        raise _Unsplittable(
            "under alora_invocation_tokens, its adapters count tokens from the sequence's end"
        )
    model: Any = models[0]
    if model.config.is_encoder_decoder:
        raise _Unsplittable("it has an encoder and a decoder")
    decoder = model.get_decoder()
    if getattr(decoder, "layerdrop", 0):
        raise _Unsplittable("under its layerdrop, the ranks would skip different blocks")
    layout = Layout(model, decoder, untried=set(positional_names(decoder.forward)))
    for blocks in _outermost(decoder, lambda module: isinstance(module, nn.ModuleList)):
        layout.blocks |= {modules.unwrapped(block): {} for block in blocks.children()}
    return layout


def _outermost(module: nn.Module, is_wanted: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    if is_wanted(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, is_wanted)


class _Probe:
    def __init__(self, layout: Layout, ranks: int, stand_ins: StandIns, device: torch.device) -> None:
        self._layout, self._ranks, self._stand_ins, self._device = layout, ranks, stand_ins, device
        self._length = _unmistakable_length(layout.model)
        self._head = layout.model.get_output_embeddings()

        ids = torch.arange(_ROWS * self._length, device=device).view(_ROWS, -1) % 11 + 4
        # Padding makes the model hand its blocks all that it ever hands them.
        self._inputs = {"input_ids": ids, "attention_mask": (ids != 4).long(), "use_cache": False}
        if self._head is not None:
            self._inputs["labels"] = ids.masked_fill(ids == 4, -100)
        if hasattr(layout.decoder.config, "output_router_logits"):
            self._inputs["output_router_logits"] = True

    def run(self, root: nn.Module) -> None:
        alone = Traders(Group(self._device))
        with self._around_blocks(self._note_token_dims, self._refuse_counting):
            whole = self._forward(alone)
        if not whole.queries:
            raise _Unsplittable("its blocks make no use of transformers' attention interface")
        if self._head is not None and not whole.has_loss:
            raise _Unsplittable("it computes its loss without transformers' loss_function")
        if not all(tensor.isfinite().all() for tensor in tensors_in(whole.output)):
            raise _Unsplittable("a trial on a few tokens gives numbers that are not finite")
        self._require_tokens_apart(alone)
        self._require_equal_in_slices(whole)
        if hasattr(root, "peft_config"):  # which may add tokens, or a cache, on the way to the model
            self._forward(_TakingTurns(Group(self._device, rank=0, size=2), []), root)

    def _forward(self, traders: Traders, model: nn.Module | None = None) -> "_Trial":
        trial = _Trial(self._layout, traders, self._ranks)
        with trial.install():
            trial.output = (self._layout.model if model is None else model)(**self._inputs, return_dict=True)
        return trial

    @contextmanager
    def _around_blocks(
        self, before: Callable[..., Any], after: Callable[..., Any] | None = None
    ) -> Iterator[None]:
        hooks = [block.register_forward_pre_hook(before, with_kwargs=True) for block in self._layout.blocks]
        hooks += [block.register_forward_hook(after) for block in self._layout.blocks if after is not None]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    # 1. The whole sequence

    def _note_token_dims(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        def note(path: Path, tensor: Tensor) -> Tensor:
            if tensor.shape.count(self._length) > 1:
                raise _Unsplittable("its blocks take a mask or a bias with a value for every pair of tokens")
            if self._length in tensor.shape:
                self._layout.blocks[block][path] = tensor.shape.index(self._length)
            return tensor

        map_with_paths(note, args, kwargs)
        self._stand_ins.counted.clear()

    def _refuse_counting(self, *_: Any) -> None:
        """The effect may show only at a length that no trial has, as in Llama 4 past 8,192 tokens."""
        if self._length in self._stand_ins.counted:
            raise _Unsplittable("its blocks number the tokens by themselves, so each slice would start at 0")

    # 2. One token of NaN

    def _require_tokens_apart(self, alone: Traders) -> None:
        poisoned: list[nn.Module] = []

        def poison(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
            if poisoned:
                return None
            poisoned.append(block)

            def one_token(path: Path, tensor: Tensor) -> Tensor:
                if path in self._layout.blocks[block] and tensor.is_floating_point():
                    tensor = tensor.clone()
                    tensor.select(self._layout.blocks[block][path], _POISONED).fill_(torch.nan)
                return tensor

            return map_with_paths(one_token, args, kwargs)

        with self._around_blocks(poison):
            states = self._forward(alone).last_hidden_state
        if states.isnan().flatten(2).any(-1).sum(-1).max() > 1:
            raise _Unsplittable(
                "its tokens also mix outside attention, as in a recurrent or convolutional layer"
            )

    # 3. Two slices

    def _require_equal_in_slices(self, whole: "_Trial") -> None:
        first = _TakingTurns(Group(self._device, rank=0, size=2), [])
        self._forward(first)
        second = self._forward(_TakingTurns(Group(self._device, rank=1, size=2), first.joined))
        traders = second.traders

        expected = [traders.cut(queries, 2) for queries in whole.queries]
        if not _are_close(second.queries, expected):
            raise _Unsplittable("its blocks compute something else from a slice than from the whole")
        for name, value in whole.output.items():
            if name == "logits" and self._head is not None:
                value = traders.cut(value, 1)
            if not _are_close(second.output.get(name), value):
                raise _Unsplittable(f"its {name} would differ from one process's")

        if self._head is not None:
            # The last token predicts nothing, so only a term of the model's own, such as a z-loss, reads it.
            with self._head.register_forward_hook(_without_last_token):
                again = self._forward(_TakingTurns(traders.group, first.joined))
            if again.output["loss"].isnan():
                raise _Unsplittable("its loss reads the logits outside transformers' loss_function")


def _without_last_token(head: nn.Module, args: Any, logits: Tensor) -> Tensor:
    logits = logits.clone()
    logits[:, -1] = torch.nan
    return logits


class _TakingTurns(Traders):
    """One of two ranks, which run one after the other. The second joins its slices to those of the first."""

    def __init__(self, group: Group, firsts: list[Tensor]) -> None:
        super().__init__(group)
        self._firsts = iter(firsts)
        self.joined: list[Tensor] = []

    def join(self, mine: Tensor, dim: int, length: int) -> Tensor:
        self.joined.append(mine)
        if self.rank == 0:  # anything of the right length will do, since its results are not used
            return torch.cat([mine, mine], dim).narrow(dim, 0, length)
        return torch.cat([next(self._firsts), mine], dim)


class _Trial(Split):
    """One forward of the probe, and what it has shown."""

    def __init__(self, layout: Layout, traders: Traders, ranks: int) -> None:
        super().__init__(layout, traders, check_batch=lambda *_: None)
        self.ranks = ranks  # of the real split
        self.queries: list[Tensor] = []  # of each call of attention, with its keys
        self.output: Any = None
        self.has_loss = False  # from the model's `loss_function`
        self.last_hidden_state = torch.empty(0)

    def make_mask(self, implementation: str, own: Callable[..., Any], request: Request) -> SplitMask:
        assert self._call is not None
        self._call.has_mask = True
        return _TrialMask(self, request["q_length"], implementation)

    def _refuse_untried(self, arguments: Mapping[str, Any]) -> None:
        self._layout.untried -= {name for name, value in arguments.items() if value is not None}

    def _run_decoder(self, forward: functools.partial[Any], arguments: Mapping[str, Any]) -> Any:
        output = super()._run_decoder(forward, arguments)
        self.last_hidden_state = output[0]
        return output

    def _loss(self, own: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        self.has_loss = True
        return super()._loss(own, *args, **kwargs)

    def _refuse(self, cause: str, way_out: str) -> Any:
        if self._call is not None and not self._call.has_mask:
            cause = "it makes its masks without transformers' attention interface"
        raise _Unsplittable(cause)


class _TrialMask(SplitMask):
    def __init__(self, trial: _Trial, length: int, implementation: str) -> None:
        super().__init__(trial.traders, length, None)
        self._trial, self._implementation = trial, implementation

    def attend(
        self, own: Attention, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any
    ) -> Tensor:
        """Each token's output comes from its own query, key and value alone."""
        check_attention(module, query, key, self._trial.ranks, kwargs)
        if unknown := interface.unknown_tensors(kwargs):
            raise _Unsplittable(f"its attention takes a {unknown[0]}, which may differ by head or token")
        if (
            self._implementation == "eager" and self.traders.rank == 1
        ):  # the others are not the model's own code
            self._require_heads_apart(own, module, query, key, value, kwargs)
        self._trial.queries += [query, key]
        copies = query.shape[1] // key.shape[1]
        score = (query * key.repeat_interleave(copies, 1)).mean(-1, keepdim=True).sigmoid()
        return (score * value.repeat_interleave(copies, 1)).transpose(1, 2).contiguous()

    def _require_heads_apart(
        self,
        own: Attention,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kwargs: dict[str, Any],
    ) -> None:
        heads, rank = Heads(self.traders, query.shape[1], key.shape[1]), self.traders.rank
        expected = own(module, query, key, value, None, **kwargs)[0]
        key, value = heads.pair_up(heads.of_keys.of(key, rank)), heads.pair_up(heads.of_keys.of(value, rank))
        altered, kwargs = heads.narrow(module, key, kwargs)
        got = own(altered, heads.of_queries.of(query, rank), key, value, None, **kwargs)[0]
        if not _are_close(got, self.traders.cut(expected, 2)):
            raise _Unsplittable(
                "its attention computes something else from a part of the heads than from all"
            )


def _unmistakable_length(model: nn.Module) -> int:
    """An odd number of tokens that is no other dimension of any tensor that the blocks may be given."""
    sizes = {size for tensor in (*model.parameters(), *model.buffers()) for size in tensor.shape}
    sizes |= {len(module) for module in model.modules() if isinstance(module, nn.ModuleList)}
    return next(length for length in itertools.count(13, 2) if all(size % length for size in sizes if size))


def _are_close(got: Any, expected: Any) -> bool:
    ours, theirs = tensors_in(got), tensors_in(expected)
    if [tensor.shape for tensor in ours] != [tensor.shape for tensor in theirs]:
        return False
    for one, other in zip(ours, theirs, strict=True):
        if one.numel() and not (one.float() - other.float()).abs().max() <= _TOLERANCE * other.abs().max():
            return False
    return True
