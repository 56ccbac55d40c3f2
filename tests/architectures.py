"""Tiny random models of every architecture that transformers ships, and a few from diffusers.

Each builder is seeded, so every rank that calls it gets the same fp32 model, on the CPU and with dropout off.
"""

import contextlib
import dataclasses
import re
import warnings

import torch
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY = 128
MOST_ELEMENTS = 10_000_000  # of parameters and buffers, counted on the meta device before any is allocated
IMAGE_TOKEN = VOCABULARY - 1

# Each size, under every name that some config gives it. A config takes those that it has.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input encoder_vocab_size decoder_vocab_size "
    "unpadded_vocab_size",
    256: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length",
    64: "intermediate_size ffn_dim ffn_hidden_size n_inner d_inner d_ff dff dim_ff encoder_ffn_dim "
    "decoder_ffn_dim intermediate_size_mlp dense_intermediate_size feed_forward_size",
    32: "hidden_size d_model n_embd emb_dim embed_dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size",
    16: "head_dim d_head dim_head kv_channels v_head_dim moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size "
    "expert_ffn_hidden_size kv_lora_rank q_lora_rank o_lora_rank index_head_dim linear_key_head_dim "
    "linear_value_head_dim linear_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input laurel_rank state_size "
    "mamba_n_heads mamba_d_head mamba_num_heads mamba_head_dim mamba_d_state ssm_state_size "
    "mamba_chunk_size chunk_size index_topk",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads num_kv_heads "
    "encoder_attention_heads decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads "
    "num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads linear_num_value_heads "
    "linear_num_heads index_n_heads o_groups",
    1: "n_group topk_group n_groups mamba_n_groups",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
DEPTHS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
    "num_decoder_layers",
    "num_encoder_layers",
    "depth",
)
NOISE = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter")

# What a type needs besides, by config class's model type.
_ALTERNATING = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_SHARED_KEYS = {**_ALTERNATING, "num_kv_shared_layers": 2}
_HYBRID = {"num_hidden_layers": 4, "attn_layer_period": 2, "attn_layer_offset": 1}
_LINEAR_AND_FULL = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
SPECIAL = {
    "bamba": {"num_hidden_layers": 4, "attn_layer_indices": [1, 3]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {**_SHARED_KEYS, "intermediate_size": 64, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": {**_SHARED_KEYS, "global_head_dim": 32},
    "gemma4_unified_text": {**_SHARED_KEYS, "global_head_dim": 32},
    "gpt_neo": {"num_layers": 4, "attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _LINEAR_AND_FULL,
    "jamba": _HYBRID,
    "kolibri1_1": {"kv_source_layers": None, "index_num_heads": 1},
    "lfm2": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": None},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"moe_layers": None},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4, "head_dim": 24},
    "recurrent_gemma": {"num_hidden_layers": 6},
    "roc_bert": {"shape_embed_dim": 8, "pronunciation_embed_dim": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}


class Unsupported(Exception):
    """The architecture cannot be made tiny, or does not run a forward and backward in plain torch."""


def causal_lm_types():
    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def tiny_causal_lm(model_type, seed=0):
    """A model with at least two layers of each kind that it has, in training mode. Raises `Unsupported`."""
    try:
        with _quiet():
            config = tiny_config(transformers.CONFIG_MAPPING[model_type])
            with torch.device("meta"):
                sketch = transformers.AutoModelForCausalLM.from_config(config)
            elements = sum(tensor.numel() for tensor in (*sketch.parameters(), *sketch.buffers()))
            if elements > MOST_ELEMENTS:
                raise ValueError(f"it still has {elements:,} elements")
            model = _seeded(seed, transformers.AutoModelForCausalLM.from_config, config, dtype=torch.float32)
            _try_a_step(model)
    except Exception as error:
        raise Unsupported(f"{model_type}: {type(error).__name__}: {error}") from error
    return model


def text_batch(seed=0, rows=2, length=12):
    """Keyword arguments under which any of the language models returns a `loss`."""
    ids = torch.randint(4, IMAGE_TOKEN, (rows, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def tiny_config(kind):
    """The default config of a config class, with every size that it has made small."""
    default = kind()
    values = {field.name: vars(default).get(field.name) for field in dataclasses.fields(kind)}
    changes = _fewer_layers(values)
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = tiny_config(type(value))
        elif name in SIZES:
            per_layer = isinstance(value, list | tuple)
            changes[name] = [SIZES[name]] * len(changes.get(name, value)) if per_layer else SIZES[name]
        elif NOISE.search(name) and isinstance(value, float):
            changes[name] = 0.0
        elif name == "is_decoder":
            changes[name] = True
        elif re.search("token_(id|index)$", name) and isinstance(value, int) and value >= VOCABULARY:
            changes[name] = {"pad": 0, "bos": 1, "eos": 2}.get(name[:3], IMAGE_TOKEN)
    return kind(**changes | SPECIAL.get(kind.model_type, {}))


def _fewer_layers(values):
    """The config values that keep two layers of each kind. Lists with an entry for each layer give the kinds."""
    depths = {name: values[name] for name in DEPTHS if isinstance(values.get(name), int)}
    depth = max(depths.values(), default=0)
    lists = {
        name: value for name, value in values.items() if isinstance(value, list) and len(value) == depth > 1
    }
    kept = {0, 1}
    for entries in lists.values():
        for entry in entries if len(set(map(str, entries))) <= 4 else ():  # More are indices, not kinds.
            kept.update([at for at, other in enumerate(entries) if other == entry][:2])
    dense = values.get("first_k_dense_replace")
    changes = {name: [entries[at] for at in sorted(kept)] for name, entries in lists.items()}
    if dense and not lists:
        return dict.fromkeys(depths, 4) | {"first_k_dense_replace": 2}
    return changes | dict.fromkeys(depths, len(kept))


def _try_a_step(model):
    with torch.random.fork_rng():
        state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        loss = model(**text_batch()).loss
        loss.backward()
    if not all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None):
        raise ValueError("its gradients are not finite")
    model.zero_grad()
    model.load_state_dict(state)  # A forward may have moved a running statistic.


def tiny_llava(seed=0):
    """Takes `text_batch` or `image_batch`."""
    size = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**size, vocab_size=VOCABULARY),
        vision_config=transformers.CLIPVisionConfig(**size, image_size=16, patch_size=8),
        image_token_index=IMAGE_TOKEN,
        image_seq_length=4,
    )
    return _seeded(seed, transformers.LlavaForConditionalGeneration, config)


def image_batch(seed=0, rows=2):
    batch = text_batch(seed, rows)
    batch["input_ids"][:, :4] = IMAGE_TOKEN
    pixels = torch.randn(rows, 3, 16, 16, generator=torch.Generator().manual_seed(seed))
    return batch | {"pixel_values": pixels}


def tiny_unet(seed=0):
    """Call it as `model(*noise_batch()).sample`."""
    from diffusers import UNet2DModel

    return _seeded(
        seed,
        UNet2DModel,
        sample_size=8,
        in_channels=4,
        out_channels=4,
        block_out_channels=(8, 8),
        norm_num_groups=4,
        layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )


def tiny_dit(seed=0):
    """Call it as `model(*noise_batch(), class_labels=torch.tensor([1, 2])).sample`."""
    from diffusers import DiTTransformer2DModel

    return _seeded(
        seed,
        DiTTransformer2DModel,
        sample_size=8,
        in_channels=4,
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=8,
        num_embeds_ada_norm=10,
    )


def noise_batch(seed=0, rows=2):
    """A noisy sample and its timesteps."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 4, 8, 8, generator=generator), torch.randint(1000, (rows,), generator=generator)


def _seeded(seed, build, *args, **kwargs):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = build(*args, **kwargs)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        if hasattr(module, "dropout_prob"):  # DiT drops class labels.
            module.dropout_prob = 0.0
    return model.train()


@contextlib.contextmanager
def _quiet():
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
