"""A small adapter of every peft method, and a check of its export against peft's own."""

import warnings

import peft
import torch

import precisionwrap as pw
from tests.architectures import text_batch, tiny_causal_lm
from tests.exports import assert_same_files, check_checkpoint_agrees, on_rank_0

_LINEAR = {"target_modules": ["q_proj", "v_proj"]}
_PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4}
# Each method takes `_LINEAR` or `_PROMPT`, and these besides.
_OPTIONS = {
    "ADALORA": {"total_step": 10},
    "ADAMSS": {"r": 8, "num_subspaces": 2},
    "BOFT": {"boft_block_size": 4},
    "C3A": {"block_size": 8},
    "FOURIERFT": {"n_frequency": 16},
    "IA3": {"feedforward_modules": []},
    "MISS": {"r": 4},
    "OFT": {"oft_block_size": 8},
    "P_TUNING": {"encoder_hidden_size": 8},
    "POLY": {"task_type": "CAUSAL_LM"},
    "ROAD": {"group_size": 8},
    "SHIRA": {"r": 2},
    "VBLORA": {"vector_length": 8, "num_vectors": 8},
    "WAVEFT": {"n_frequency": 16},
}
_WHOLE_OPTIONS = {
    "ADAPTION_PROMPT": {"adapter_len": 4, "adapter_layers": 2, "task_type": "CAUSAL_LM"},
    "LN_TUNING": {},
    "SHADOW": {"task_type": "CAUSAL_LM"},
    "TRAINABLE_TOKENS": {"token_indices": [5, 6], "target_modules": ["embed_tokens"]},
}
# Settings under which a method saves other tensors than it holds, or more than its own.
VARIANTS = {
    "LORA-dora": {"use_dora": True},
    "LORA-embeddings": {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
    "LORA-modules_to_save": {"modules_to_save": ["lm_head", "norm"]},
    "LORA-tokens": {"trainable_token_indices": [5, 6]},
    "PREFIX_TUNING-projected": {"prefix_projection": True, "encoder_hidden_size": 8},
    "P_TUNING-lstm": {"encoder_reparameterization_type": "LSTM"},
    "VBLORA-top": {"save_only_topk_weights": True},
}


def methods():
    return [method.value for method in peft.PeftType]


def adapter_config(case):
    """`case` is a method's name or one of `VARIANTS`."""
    method = case.partition("-")[0]
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    usual = _PROMPT if issubclass(kind, peft.PromptLearningConfig) else _LINEAR
    return kind(**_WHOLE_OPTIONS.get(method, usual | _OPTIONS.get(method, {})) | VARIANTS.get(case, {}))


def adapted(case, folder=None):
    """A Llama with an adapter whose weights have moved, as if by training. X-LoRA needs `folder` for its experts."""
    config = _mixture_config(folder) if case == "XLORA" else adapter_config(case)
    base = _base()
    torch.manual_seed(0)
    model = peft.get_peft_model(base, config)
    for param in model.parameters():
        if param.requires_grad:
            param.data.add_(torch.randn_like(param), alpha=0.1)
    return model.eval()


def check_adapter_export(case, folder, backend="single"):
    with warnings.catch_warnings(action="ignore"):
        plain, wrapped = adapted(case, folder), pw.wrap_model(adapted(case, folder), "fp32", backend)
        on_rank_0(torch.no_grad()(plain.save_pretrained), folder / "theirs")
        pw.export(wrapped, folder / "ours")
        assert_same_files(folder / "ours", folder / "theirs")
        check_checkpoint_agrees(wrapped, folder, trainable_only=True)

        torch.manual_seed(1)
        reloaded = peft.PeftModel.from_pretrained(_base(), folder / "ours", torch_device="cpu")
        torch.testing.assert_close(_logits(reloaded, case), _logits(plain, case))


def _base():
    model = tiny_causal_lm("llama")
    model.config.use_cache = False
    return model


def _mixture_config(folder):
    experts = {str(index): str(folder / f"expert-{index}") for index in range(2)}
    for path in experts.values():
        on_rank_0(adapted("LORA").save_pretrained, path)
    return peft.XLoraConfig(task_type="CAUSAL_LM", hidden_size=32, xlora_size=8, adapters=experts)


@torch.no_grad()
def _logits(model, case):
    tasks = {"task_ids": torch.tensor([0, 0])} if case in ("POLY", "MULTITASK_PROMPT_TUNING") else {}
    return model.eval()(input_ids=text_batch()["input_ids"], **tasks).logits
