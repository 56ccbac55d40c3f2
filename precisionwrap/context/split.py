"""Where a model's sequence is cut and joined."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from precisionwrap.context import interface
from precisionwrap.context.attention import SplitMask
from precisionwrap.context.base import Context
from precisionwrap.context.layout import Layout, Path, map_with_paths, positional_names
from precisionwrap.context.masks import Request, visible_ranges
from precisionwrap.context.outputs import NoCache, join_outputs, loss_of_slices
from precisionwrap.context.pieces import Pieces
from precisionwrap.context.trade import Traders
from precisionwrap.errors import PolicyError
from precisionwrap.internals import torch_private
from precisionwrap.internals.nested import Arguments, tensors_in
from precisionwrap.ranks.group import Group

BatchCheck = Callable[[Mapping[str, Any], bool], None]

# What a decoder makes embeddings, positions and masks from, before any block has cut the sequence.
_READ_WHOLE = frozenset({"input_ids", "inputs_embeds", "token_type_ids", "position_ids", "attention_mask"})
_TEXT_ALONE = "This model can be split only on text alone. For other inputs, use context=1."


@dataclass
class _Call:
    """What is known of the forward under way."""

    is_split: bool
    cuts_logits: bool = False
    has_mask: bool = False
    mask: SplitMask | None = None  # of the latest block
    logits_are_cut: bool = False


class Split(Context):
    """Stands before the forwards of the model and its decoder, and hooks the blocks and the head."""

    def __init__(self, layout: Layout, traders: Traders, check_batch: BatchCheck) -> None:
        super().__init__(traders)
        self._layout, self._check_batch = layout, check_batch
        self.config = layout.decoder.config
        self._call: _Call | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model holds `None` in this place, and so runs unsplit."""
        return type(None), ()

    def install(self) -> ExitStack:
        """Closing the result leaves the model as it was."""
        interface.install()
        model, undo = self._layout.model, ExitStack()
        self._stand_before(self._layout.decoder, "forward", "_run_decoder", undo)
        self._stand_before(model, "forward", "_run_model", undo)
        if hasattr(model, "generate"):
            self._stand_before(model, "generate", "_run_unsplit", undo)
        hooks = dict.fromkeys(self._layout.blocks, "_before_block")
        if (head := model.get_output_embeddings()) is not None:
            hooks[head] = "_before_head"
        for module, method in hooks.items():
            # First, so that the policy's casts meet only the slice.
            hook = functools.partial(_hook, self, method)
            undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
        return undo

    def _stand_before(self, module: nn.Module, name: str, method: str, undo: ExitStack) -> None:
        """Not a hook, since peft calls a model's `forward` by name."""
        own = getattr(module, name)
        if name in vars(module):
            undo.callback(vars(module).__setitem__, name, own)
        else:
            undo.callback(vars(module).pop, name)
        entry = functools.partial(_enter, self, method, own, positional_names(own))
        # Trainers read its signature. Annotations are left out, since they may not be picklable.
        vars(module)[name] = functools.update_wrapper(entry, own, ("__name__", "__doc__"), updated=())

    # A forward, from the outside in

    def _run_unsplit(self, forward: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        outer, self._call = self._call, _Call(is_split=False)
        try:
            return forward()
        finally:
            self._call = outer

    def _run_model(self, forward: functools.partial[Any], arguments: Mapping[str, Any]) -> Any:
        if self._call is not None:
            return forward()
        model = self._layout.model
        with self._calling(arguments) as call:
            forward = self._with_whole_input_gradients(forward, call)
            has_labels = arguments.get("labels") is not None
            may_cut = self._layout.may_cut_logits and not self._head_takes_whole
            call.cuts_logits = may_cut and call.is_split and has_labels and model.training
            if not call.cuts_logits:
                return forward()
            own_loss = model.loss_function
            model.loss_function = functools.partial(self._loss, own_loss)
            try:
                return forward()
            finally:
                model.loss_function = own_loss

    def _run_decoder(self, forward: functools.partial[Any], arguments: Mapping[str, Any]) -> Any:
        if self._call is None:  # it is called on its own
            with self._calling(arguments) as call:
                return self._run_decoder(self._with_whole_input_gradients(forward, call), arguments)
        call = self._call
        if not call.is_split:
            return forward()
        if arguments.get("output_attentions") or getattr(self.config, "output_attentions", False):
            self._refuse("output_attentions is set, and no rank has all the heads", "Turn it off.")
        self._refuse_untried(arguments)
        output = forward(return_dict=True)
        if call.mask is not None:
            join_outputs(output, call.mask)
        wants_dict = arguments.get("return_dict")
        return (
            output if (self.config.return_dict if wants_dict is None else wants_dict) else output.to_tuple()
        )

    @torch_private.never_compiled
    def _with_whole_input_gradients(
        self, forward: functools.partial[Any], call: _Call
    ) -> functools.partial[Any]:
        """A rank has only its slice's gradient. The backend averages the weights', and this does an input's."""
        if not call.is_split or not torch.is_grad_enabled():
            return forward

        def averaged(path: Path, tensor: Tensor) -> Tensor:
            if tensor.requires_grad:
                tensor = tensor.view_as(tensor)  # so that the hook stays off the caller's tensor
                tensor.register_hook(self.traders.mean)
            return tensor

        args, kwargs = map_with_paths(averaged, forward.args, forward.keywords)
        return functools.partial(forward.func, *args, **kwargs)

    def _refuse_untried(self, arguments: Mapping[str, Any]) -> None:
        """A decoder may use a value for each token between its blocks, as Qwen3-VL does to add image features."""
        tokens = tensors_in([arguments.get("input_ids"), arguments.get("inputs_embeds")])
        for name in sorted(self._layout.untried - _READ_WHOLE):
            value = arguments.get(name)
            if tokens and isinstance(value, Tensor) and value.shape[:2] == tokens[0].shape[:2]:
                self._refuse(
                    f"the decoder is given {name}, with a value for each token, and would pair that with a slice",
                    _TEXT_ALONE,
                )

    @contextmanager
    def _calling(self, arguments: Mapping[str, Any]) -> Iterator[_Call]:
        call = self._begin(arguments)
        try:
            yield call
        finally:
            self._end(call)

    @torch_private.never_compiled
    def _begin(self, arguments: Mapping[str, Any]) -> _Call:
        from transformers import Cache

        training = self._layout.model.training
        has_cache = any(isinstance(value, Cache | NoCache) for value in arguments.values())
        if has_cache and training:
            self._refuse(
                "this forward in training mode is given a key-value cache, as in prefix tuning",
                "To decode, call model.eval() first. To train on a cache, use context=1.",
            )
        # Decoding needs a whole cache, so it runs as `generate` does.
        is_split = training or not (has_cache or arguments.get("use_cache"))
        if is_split:
            if not torch_private.in_backward():
                self._check_batch(arguments, training)
            interface.splitting.append(self)
        self._call = _Call(is_split)
        return self._call

    @torch_private.never_compiled
    def _end(self, call: _Call) -> None:
        self._call = None
        if call.is_split:
            interface.splitting.remove(self)

    @torch_private.never_compiled
    def make_mask(self, implementation: str, own: Callable[..., Any], request: Request) -> SplitMask:
        assert self._call is not None
        self._call.has_mask = True
        length, whole = request["q_length"], None
        would_be_dense = implementation in interface.BUILDS_DENSE_MASKS and length == request["kv_length"]
        if would_be_dense and (ranges := visible_ranges(request)):
            whole = Pieces(*ranges, is_eager=implementation == "eager")
        if whole is None or not whole.can_serve:
            whole = own(**request)
        # With fewer tokens than ranks, each rank computes them all.
        traders = self.traders if length >= self.traders.size else Traders(Group(self.traders.group.device))
        return SplitMask(traders, length, whole)

    def _before_block(
        self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        call, mask = self._call, mask_among(args, kwargs)
        if mask is None:
            if call is not None and call.is_split and not call.has_mask:
                self._refuse(
                    "the model was given a finished attention mask, which holds a value for every pair of tokens",
                    "Pass a mask of (rows, tokens) for padding, or position_ids that restart for packed rows.",
                )
            return None
        if call is not None:
            call.mask = mask
        if mask.position_ids is None:
            mask.position_ids = kwargs.get("position_ids")
        dims = self._layout.blocks[block]
        if not dims and self.traders.size > 1:  # the probe never saw it run
            self._refuse(f"this batch runs a {type(block).__name__}, which text does not", _TEXT_ALONE)

        def cut(path: Path, tensor: Tensor) -> Tensor:
            dim = dims.get(path)
            if dim is not None and dim < tensor.ndim and tensor.shape[dim] == mask.length:
                return mask.slice_of(tensor, dim)
            return tensor

        return map_with_paths(cut, args, kwargs)

    def _before_head(
        self, head: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        call = self._call
        if call is None or not call.cuts_logits or args[0].ndim != 3 or args[0].shape[1] < self.traders.size:
            return None
        call.logits_are_cut = True
        return (self.traders.cut(args[0], 1), *args[1:]), kwargs

    @torch_private.never_compiled
    def _loss(self, own: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        is_cut = self._call is not None and self._call.logits_are_cut
        return loss_of_slices(self.traders, own, *args, **kwargs) if is_cut else own(*args, **kwargs)

    def _refuse(self, cause: str, way_out: str) -> NoReturn:
        raise PolicyError(f"backend.context is {self.traders.size}, but {cause}. {way_out}")


def mask_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> SplitMask | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, SplitMask)), None)


# What the model holds. They name the method, since `split` is `None` in a copy.


def _enter(
    split: Split | None, method: str, own: Callable[..., Any], names: list[str], /, *args: Any, **kwargs: Any
) -> Any:
    forward = functools.partial(own, *args, **kwargs)
    if split is None:
        return forward()
    return getattr(split, method)(forward, dict(zip(names, args, strict=False)) | kwargs)


@torch_private.never_compiled
def _hook(split: Split | None, method: str, *call: Any) -> Arguments | None:
    return None if split is None else getattr(split, method)(*call)
