"""Tiny random models of the kinds that people bring, each with a loss on seeded data."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import peft
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import precisionwrap as pw
from tests.helpers import DEVICE, rank

VOCAB = 67  # odd, so that shards are uneven
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def llama(**options):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**{"vocab_size": VOCAB, **SIZES, **options}))


def lora():
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama().bfloat16(), config)


def whisper():
    sides = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    config = hf.WhisperConfig(
        vocab_size=VOCAB, d_model=32, num_mel_bins=8, max_source_positions=8, max_target_positions=16,
        pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1,
        **{f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sides.items()},
    )  # fmt: skip
    return hf.WhisperForConditionalGeneration(config)


def clip():
    text = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 2, **SIZES}
    vision = {"image_size": 16, "patch_size": 8, **SIZES}
    return hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=vision, projection_dim=16))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, 32), nn.Linear(32, VOCAB)
        self.register_buffer("positions", torch.sin(torch.arange(8)[:, None] * torch.linspace(0.1, 1, 32)))
        self.core = nn.Transformer(32, 4, 2, 2, 48, dropout=0.0, batch_first=True)

    def forward(self, ids):
        x = self.embed(ids) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(8, ids.device)
        return F.cross_entropy(self.head(self.core(x, x, tgt_mask=mask)).flatten(0, 1).float(), ids.flatten())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 16, 2, batch_first=True), nn.Linear(16, 1)

    def forward(self, x):
        state = x.new_ones(2, len(x), 16)
        return (self.head(self.lstm(x, (state, state))[0]) - x[..., :1]).square().mean()


class ScaleNorm(nn.Module):
    """A norm that torch does not know, with a scalar weight, and which would return fp32 if left alone."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return self.gain * x / x.norm(dim=-1, keepdim=True)


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.time, self.mix = norm(), nn.Linear(8, 16), nn.Linear(16, 16)

    def forward(self, x, t):
        angles = t[:, None] * torch.exp(-math.log(1000) * torch.arange(8, device=t.device) / 8)
        return x + self.mix(F.silu(self.norm(x) + self.time(angles.sin())))


class Denoiser(nn.Module):
    def __init__(self, norm=lambda: nn.LayerNorm(16)):
        super().__init__()
        self.first, self.last = nn.Linear(5, 16), nn.Linear(16, 5)
        self.blocks = nn.ModuleList(Block(norm) for _ in range(2))

    def forward(self, x, t):
        h = self.first(x)
        for block in self.blocks:
            h = block(h, t)
        return (self.last(h) - x).square().mean()


def ids():
    return torch.randint(3, VOCAB, (4, 8)).to(DEVICE)


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


def language(model):
    tokens = ids()
    return model(input_ids=tokens, labels=tokens).loss


def images(model):
    return model(pixel_values=randn(4, 3, 16, 16), labels=ids()[:, 0] % 2).loss


def denoising(model):
    return model(randn(4, 5), torch.rand(4).to(DEVICE) * 1000)


@dataclass
class Case:
    make: Callable
    run: Callable = language
    tolerance: float = 0.03  # of the whole bf16 gradient, against fp32's

    def build(self, seed=0):
        torch.manual_seed(seed)
        return self.make().train()

    def loss(self, model, seed):
        torch.manual_seed(1000 + seed)
        return self.run(model)


NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
MODELS = {
    "llama": Case(llama),
    "llama_tied": Case(lambda: llama(tie_word_embeddings=True)),
    "gpt2": Case(
        lambda: hf.GPT2LMHeadModel(
            hf.GPT2Config(vocab_size=VOCAB, n_embd=32, n_layer=2, n_head=4, **NO_DROPOUT)
        )
    ),
    "bert": Case(
        lambda: hf.BertForMaskedLM(
            hf.BertConfig(
                vocab_size=VOCAB, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **SIZES
            )
        )
    ),
    "t5": Case(
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=VOCAB, decoder_start_token_id=0, **T5)),
        tolerance=0.1,
    ),
    "whisper": Case(whisper, lambda model: model(input_features=randn(4, 8, 16), labels=ids()).loss),
    "vit": Case(
        lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=8, **SIZES)), images
    ),
    "resnet": Case(
        lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
        ),
        images,
        tolerance=0.3,  # rounding flips ReLUs and max-pools
    ),
    "mixtral": Case(
        lambda: hf.MixtralForCausalLM(
            hf.MixtralConfig(vocab_size=VOCAB, num_key_value_heads=2, num_local_experts=4, **SIZES)
        )
    ),
    "mamba": Case(
        lambda: hf.MambaForCausalLM(
            hf.MambaConfig(vocab_size=VOCAB, hidden_size=32, state_size=4, num_hidden_layers=2)
        )
    ),
    "clip": Case(
        clip,
        lambda model: model(input_ids=ids(), pixel_values=randn(4, 3, 16, 16), return_loss=True).loss,
        tolerance=0.05,
    ),
    "lora": Case(lora),
    "transformer": Case(Translator, lambda model: model(ids()), tolerance=0.1),
    "lstm": Case(Recurrent, lambda model: model(randn(4, 7, 6))),
    "timesteps": Case(Denoiser, denoising),
    "custom_norm": Case(lambda: Denoiser(ScaleNorm), denoising),
}
LLAMA, SMALL = MODELS["llama_tied"], MODELS["timesteps"]


def reference_grads(case, seeds, prepare=lambda model: model.float()):
    """The mean gradient over some batches, in plain torch."""
    total = {}
    for seed in seeds:
        model = prepare(case.build()).to(DEVICE)
        case.loss(model, seed).backward()
        for name, param in model.named_parameters():
            if param.requires_grad:
                grad = torch.zeros_like(param) if param.grad is None else param.grad
                total[name] = total.get(name, 0) + grad.float().cpu() / len(seeds)
    return total


def train(case, model, optimizer, steps, same_data=False):
    for index in steps:
        optimizer.backward(case.loss(model, index * 8 + (0 if same_data else rank())))
        optimizer.step()
        optimizer.zero_grad()


def wrapped_adamw(case, policy, backend, seed=0, options=None, **overrides):
    model = pw.wrap_model(case.build(seed), pw.load_policy(policy, **overrides), backend)
    inner = torch.optim.AdamW(pw.param_groups(model, 0.1), lr=1e-2, **(options or {}))
    return model, pw.wrap_optimizer(inner, model)
