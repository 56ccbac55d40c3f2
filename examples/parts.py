"""The small models and made-up data that the examples share, in plain torch. Nothing is downloaded."""

import atexit
import time
from collections import OrderedDict
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY, WIDTH, HEADS = 128, 64, 4


def local_device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    torch.accelerator.set_device_index(dist.get_node_local_rank(fallback_rank=0))
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def join_ranks() -> torch.device:
    device = local_device()
    if not dist.is_initialized():
        dist.init_process_group(dist.get_default_backend_for_device(device))
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        atexit.register(time.sleep, 0.1)  # gloo's threads abort a process that ends under them
    return device


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(dist.get_rank() if dist.is_initialized() else 0)


def token_batches(device: torch.device) -> Iterator[Tensor]:
    """Rows that count upwards in threes, which a model can learn."""
    generator = _generator()
    while True:
        starts = torch.randint(VOCABULARY, (4, 1), generator=generator)
        yield ((starts + 3 * torch.arange(16)) % VOCABULARY).to(device)


def view_batches(device: torch.device) -> Iterator[Tensor]:
    """Two noisy views of each of eight examples, one after the other."""
    generator = _generator()
    while True:
        examples = torch.randn(8, 32, generator=generator).repeat(2, 1)
        yield (examples + 0.3 * torch.randn(16, 32, generator=generator)).to(device)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(_rotate(q, angles), _rotate(k, angles), v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.silu(self.up(self.mlp_norm(x))))


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


class LanguageModel(nn.Module):
    """A Llama in miniature, which returns its loss."""

    def __init__(self, layers: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.register_buffer(
            "inv_freq", 10_000 ** -torch.linspace(0, 1, WIDTH // HEADS // 2), persistent=False
        )
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * self.inv_freq.float()
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, angles)
        logits = self.head(self.norm(x)).float()
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def pretrained() -> LanguageModel:
    """Stands in for `from_pretrained`: bfloat16 weights, and rotary frequencies made in float32."""
    torch.manual_seed(0)
    model = LanguageModel()
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    return model


class Lora(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.base = base
        self.a, self.b = (
            nn.Linear(base.in_features, rank, bias=False),
            nn.Linear(rank, base.out_features, bias=False),
        )
        nn.init.zeros_(self.b.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.b(self.a(x))


def with_adapters(model: LanguageModel) -> LanguageModel:
    model.requires_grad_(False)
    for layer in model.layers:
        layer.qkv = Lora(layer.qkv)
    return model


class HomemadeBatchNorm(nn.Module):
    """A norm layer that is none of torch's classes, so FSDP1 does not know to spare it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        mean, var = (x.mean(0), x.var(0)) if self.training else (self.running_mean, self.running_var)
        self.running_mean.lerp_(mean.detach(), 0.1)
        self.running_var.lerp_(var.detach(), 0.1)
        return (x - mean) * torch.rsqrt(var + 1e-3) * self.weight + self.bias


def encoder() -> nn.Module:
    torch.manual_seed(0)
    blocks = (
        nn.Sequential(
            OrderedDict(fc=nn.Linear(n, WIDTH, bias=False), norm=HomemadeBatchNorm(WIDTH), act=nn.GELU())
        )
        for n in (32, WIDTH)
    )
    return nn.Sequential(OrderedDict(blocks=nn.Sequential(*blocks), head=nn.Linear(WIDTH, 16)))


def contrastive_loss(first: Tensor, every_second: Tensor) -> Tensor:
    """Each first view must pick out its own second view from those of all ranks."""
    logits = F.normalize(first.float()) @ F.normalize(every_second.float()).T / 0.2
    targets = torch.arange(len(first), device=first.device) + dist.get_rank() * len(first)
    return F.cross_entropy(logits, targets)
