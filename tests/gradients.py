"""The check of one architecture's gradients against plain torch, for the tests and the sweep."""

import copy
import re
import warnings

import torch

import precisionwrap as pw
from tests.architectures import text_batch
from tests.helpers import DEVICE, distance, rank, world_size


def language_loss(model, seed):
    return model(**on_device(text_batch(seed))).loss


def on_device(batch):
    return {
        key: value.to(DEVICE) if isinstance(value, torch.Tensor) else value for key, value in batch.items()
    }


def check_gradients(model, backends, loss=language_loss):
    """Under `fp32` the gradients are plain torch's, and under `fp32_master` close to them, on every backend.

    Returns the setting that `fp32_master` needed, taken from its error, or `None`. A fault is an exception.
    """
    for module in model.modules():  # some hold on to a state from their last forward, which cannot be copied
        vars(module).update({k: v.detach() for k, v in vars(module).items() if isinstance(v, torch.Tensor)})
    with warnings.catch_warnings(action="ignore"):
        expected, setting, results = _plain(model, loss, torch.float32), None, []
        for backend in backends:
            error = distance(_wrapped(model, loss, "fp32", backend), expected)
            assert error < 1e-4, f"fp32 on {backend} is {error:.2g} from plain torch"
            try:
                results.append(_wrapped(model, loss, "fp32_master", backend))
            except RuntimeError as mismatch:
                if not (named := re.search(r"precisionwrap: .* Set `(\w+): (\w+)`", str(mismatch))):
                    raise
                setting = f"{named[1]}: {named[2]}"
                results.append(_wrapped(model, loss, pw.Policy(**{named[1]: named[2]}), backend))
        # Rounding can send a token to another expert. Then the measure is what bf16 costs in plain torch.
        error = distance(results[0], expected)
        if not error < 0.05:
            usual = distance(_plain(model, loss, torch.bfloat16), expected)
            assert error < 2 * usual, f"fp32_master is {error:.2g} from fp32, and plain bf16 {usual:.2g}"
        assert all(distance(other, results[0]) == 0 for other in results), "the backends' bits differ"
    return setting


def _plain(model, loss, dtype):
    total = {}
    for seed in range(world_size()):
        plain = copy.deepcopy(model).to(DEVICE)
        for param in plain.parameters():
            param.data = param.data.to(dtype) if param.is_floating_point() else param.data
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype != torch.float32):
            torch.manual_seed(seed)
            value = loss(plain, seed)
        value.backward()
        for name, param in plain.named_parameters():
            if param.requires_grad:
                grad = torch.zeros_like(param) if param.grad is None else param.grad
                total[name] = total.get(name, 0) + grad.float().cpu() / world_size()
    return total


def _wrapped(model, loss, policy, backend):
    wrapped = pw.wrap_model(copy.deepcopy(model), policy, backend)
    torch.manual_seed(rank())
    loss(wrapped, rank()).backward()
    return pw.full_grads(wrapped)
