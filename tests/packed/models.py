"""Tiny models with frozen bases, and their twins that hold the dequantised values."""

import contextlib
import re
from unittest import mock

import peft
import torch
import transformers as hf

import precisionwrap as pw
from precisionwrap.packed.formats import FORMATS
from precisionwrap.packed.unit import PackedUnit
from precisionwrap.runtime.runtime import runtime_of
from tests.helpers import DEVICE, rank
from tests.zoo import SIZES, VOCAB

_QV = {"target_modules": ["q_proj", "v_proj"]}
_LLAMA = hf.LlamaConfig(vocab_size=VOCAB, **SIZES | {"num_hidden_layers": 3})
_MIXTRAL = hf.MixtralConfig(vocab_size=VOCAB, **SIZES, num_key_value_heads=2, num_local_experts=4)
_GPT2 = hf.GPT2Config(
    vocab_size=VOCAB, n_embd=32, n_layer=2, n_head=2, n_positions=16, bos_token_id=1, eos_token_id=2,
    resid_pdrop=0, embd_pdrop=0, attn_pdrop=0,
)  # fmt: skip
CASES = {
    "lora": (_LLAMA, {"target_modules": ["up_proj", "down_proj"]}),
    "all linear": (_LLAMA, {"target_modules": "all-linear"}),
    "dora": (_LLAMA, _QV | {"use_dora": True}),
    "conv1d": (_GPT2, {"fan_in_fan_out": True}),
    "experts": (_MIXTRAL, _QV),
    "adapted experts": (_MIXTRAL, {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
    "one block": (_LLAMA, _QV | {"layers_to_transform": [1]}),  # the others hold nothing that FSDP shards
}
# What should be packed, written out by name.
PACKED = re.compile(r"\.\d+\..*(_proj|c_attn|c_fc)(\.base_layer)?(\.weight)?$")
WEIGHTS = 3 * (4 * 32 * 32 + 3 * 32 * 48)  # that the Llama has packed


def base(case="lora", dtype=torch.bfloat16, seed=0):
    torch.manual_seed(seed)
    config = CASES[case][0]
    return hf.AutoModelForCausalLM.from_config(type(config).from_dict(config.to_dict())).to(dtype)


def adapted(case="lora", dtype=torch.bfloat16, seed=0):
    config = peft.LoraConfig(r=4, init_lora_weights=False, **CASES[case][1])
    return peft.get_peft_model(base(case, dtype, seed), config).train()


def blocks(model):
    return model.base_model.model.model.layers


def dequantise(model, form="nf4"):
    """Give a plain model the values that packing would leave of its frozen matrices."""
    for name, param in model.named_parameters():
        if PACKED.search(name) and not param.requires_grad:
            codes, scales = FORMATS[form].pack(param.flatten())
            param.copy_(FORMATS[form].unpack(codes, scales, param.dtype).view(param.shape))
    return model


def policy(name="fp32_master", form="nf4", **overrides):
    return pw.load_policy(name, frozen_dtype=form, **overrides)


def twins(backend, build=adapted, name="fp32_master", form="nf4", mesh=None, **overrides):
    """A model with a packed base, and one under the same policy that holds the dequantised values."""
    packed = pw.wrap_model(build(), policy(name, form, **overrides), backend, mesh=mesh)
    plain = pw.wrap_model(dequantise(build(), form), policy(name, None, **overrides), backend, mesh=mesh)
    return packed, plain


def tokens(seed=0):
    return torch.randint(3, VOCAB, (2, 8), generator=torch.Generator().manual_seed(10 * seed + rank())).to(
        DEVICE
    )


def loss_of(model, seed=0):
    return model(input_ids=tokens(seed), labels=tokens(seed), use_cache=False).loss


def adamw(model):
    return pw.wrap_optimizer(torch.optim.AdamW(model.parameters(), lr=1e-2), model)


def train(model, steps=2, loss=loss_of, optimizer=None):
    """The losses, and all weights afterwards."""
    optimizer, results = optimizer or adamw(model), {}
    for step in range(steps):
        value = loss(model, step)
        optimizer.backward(value, average=not runtime_of(model).policy.reproducible)
        optimizer.step()
        optimizer.zero_grad()
        results[f"loss {step}"] = value.detach()
    return results | pw.full_state_dict(model)


def held_bytes(model):
    """Of this rank's codes and scales."""
    runtime = runtime_of(model)
    stores = {runtime.packed.store_of(tensor) for tensor in runtime.plan.params if tensor.packed}
    tensors = [value for store in stores for value in vars(store).values() if isinstance(value, torch.Tensor)]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


@contextlib.contextmanager
def events():
    """Records when each block's runs are gathered and widened, as (event, the block's number)."""
    seen = []

    def noting(event):
        method = getattr(PackedUnit, event)

        def noted(self, *args):
            seen.append((event, int(self.unit.name.rpartition(".")[2])))
            return method(self, *args)

        return mock.patch.object(PackedUnit, event, noted)

    with noting("gather"), noting("widen"):
        yield seen
