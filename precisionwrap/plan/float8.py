"""Choosing the linear layers that torchao runs in float8."""

from torch import nn

from precisionwrap.errors import PolicyError
from precisionwrap.internals import modules
from precisionwrap.model_libraries import transformers
from precisionwrap.plan.exclusions import find_exclusions
from precisionwrap.plan.outputs import find_outputs
from precisionwrap.policy import Policy


def choose_linears(model: nn.Module, policy: Policy) -> tuple[set[nn.Module], list[str]]:
    """The layers to convert, and lines for `describe` on what was converted and skipped."""
    kept, outputs = find_exclusions(model, policy).modules, find_outputs(model, policy)
    linears = {module: name for name, module in modules.named_modules(model) if isinstance(module, nn.Linear)}
    head = transformers.output_head(model) or next(reversed(linears), None)
    chosen: set[nn.Module] = set()
    skipped: dict[str, dict[str, None]] = {}
    for linear, name in linears.items():
        if linear in kept:
            reason = "kept in fp32"
        elif linear in outputs:
            reason = "in keep_fp32.outputs"
        elif linear in head.modules():  # type: ignore[union-attr]
            reason = "the output head"
        elif type(linear) is not nn.Linear or not modules.is_leaf(linear):
            reason = "not a plain Linear"
        elif linear.in_features % 16 or linear.out_features % 16:
            reason = "a side is not a multiple of 16"
        else:
            chosen.add(linear)
            continue
        skipped.setdefault(reason, {})[modules.starred(name)] = None
    notes = [f"float8 skips {', '.join(names)}: {reason}" for reason, names in skipped.items()]
    if not chosen:
        raise PolicyError(
            f"float8 is set, but the model has no Linear to convert. {'. '.join([*notes, 'Use fp32_master'])}."
        )
    assert policy.float8 is not None
    kind = policy.float8.recipe + (", emulated" if policy.float8.emulate else "")
    return chosen, [f"float8 ({kind}) runs {len(chosen)} of {len(linears)} linear layers", *notes]
