"""LoRA on a packed base (`frozen_dtype`): its memory, its step and its kernel.

    python -m scripts.benchmarks.packed time kernel
    torchrun --standalone --nproc-per-node 2 -m scripts.benchmarks.packed memory

memory: a rank's peak while it loads a Llama from bf16 files and then trains, at two sizes ten times apart.
time:   a step on one process, beside peft on bitsandbytes' 4-bit layers and on a bf16 base.
kernel: widening alone, beside bitsandbytes' kernel and the eager code.
"""

import argparse
import functools
import gc
import importlib.util
import statistics
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn

import precisionwrap as pw
from precisionwrap.packed.formats import FORMATS, RUN, Format
from precisionwrap.packed.widen import widen
from precisionwrap.tools import connect
from recipes.model.widening import slow_dtypes, widened_products
from scripts.benchmarks import common
from scripts.benchmarks.common import VOCAB, PeakMemory, interleave, llama, ratio, say, timed

WORLD = connect()
DEVICE, BF16, MIB = WORLD.device, torch.bfloat16, 2**20
HAS_BITSANDBYTES = importlib.util.find_spec("bitsandbytes") is not None
BITSANDBYTES, PEFT_BF16, OUR_BF16 = "peft on bitsandbytes' NF4", "peft on bf16", "precisionwrap on bf16"

Step = Callable[[], Tensor]  # it returns the loss


def save_llama(folder: Path, hidden: int, layers: int, vocabulary: int | None = None) -> Path:
    """A Llama in bf16 whose blocks have the same random weights, so that it takes little memory to write."""
    if WORLD.rank == 0:
        model = llama(hidden, 1).to(BF16)
        model.resize_token_embeddings(vocabulary)
        block = model.model.layers[0].state_dict()
        tensors = model.state_dict()
        for layer in range(1, layers):
            tensors |= {f"model.layers.{layer}.{name}": tensor.clone() for name, tensor in block.items()}
        model.config.num_hidden_layers = layers
        model.save_pretrained(folder, state_dict=tensors)
    return Path(WORLD.from_rank_0(str(folder)))


def empty_llama(folder: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)  # no file holds its buffer
    return model


def with_adapters(model: Any, rank: int, targets: Any) -> Any:
    """Every contender gets the same adapters, in fp32, whatever device its base is on."""
    model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=targets))
    torch.manual_seed(0)
    for name, module in model.named_modules():
        if name.endswith(("lora_A.default", "lora_B.default")):
            module.weight = nn.Parameter(torch.randn(module.weight.shape) / 100)
    return model.train()


def adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], 1e-5, fused=True)


def our_step(model: nn.Module, tokens: Tensor) -> Step:
    return common.wrapped_step(model, adamw(model), tokens)


def peft_step(model: nn.Module, tokens: Tensor) -> Step:
    """Under autocast, as with Trainer's `bf16=True`, so that the adapters' products are bf16 on both sides."""
    optimizer = adamw(model.to(DEVICE))

    def step() -> Tensor:
        with torch.autocast(DEVICE.type, BF16):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def memory(args: argparse.Namespace, scratch: Path) -> None:
    """The vocabulary, the adapters and the batch are tiny, so that what is measured is the base."""
    layer_counts = (args.layers, 10 * args.layers)
    folders = [save_llama(scratch / f"memory {count}", args.hidden, count, 64) for count in layer_counts]
    warm_up = save_llama(scratch / "warm-up", args.hidden, 2, 64)
    say(f"\nThe highest of {WORLD.size} x {DEVICE.type}, in MiB. A peak should be within the share and the")
    say("allowance, which is two widened units and all that is not packed.\n")
    say(
        "| format | backend | packed weights | share | allowance | peak, loading | peak, a step | held / share |"
    )
    say("|---" * 8 + "|")
    for format in args.formats:
        for backend in args.backends or (["fsdp1", "fsdp2"] if WORLD.size > 1 else ["single"]):
            memory_row(warm_up, format, backend)  # imports, kernels and libraries' workspaces come once
            for folder in folders:
                say(memory_row(folder, format, backend))


def memory_row(folder: Path, format: str, backend: str) -> str:
    model = with_adapters(empty_llama(folder), 1, ["q_proj"])
    blocks = model.base_model.model.model.layers
    unit = sum(param.numel() for param in blocks[0].parameters() if param.ndim == 2 and param.is_meta)
    packed = unit * len(blocks)
    share = packed // RUN * (FORMATS[format].code_bytes + BF16.itemsize)
    share /= WORLD.size if backend.startswith("fsdp") else 1
    allowance = (2 * unit - packed) * BF16.itemsize + sum(param.nbytes for param in model.parameters())

    held_before = bytes_in_tensors()
    process = PeakMemory()
    model = pw.wrap_model(model, pw.load_policy("fp32_master", frozen_dtype=format), backend, weights=folder)
    loading = process.peak()
    step = our_step(model, torch.arange(2, device=DEVICE)[None])
    step()
    process.restart()
    step()
    stepping = process.peak()
    held = (
        bytes_in_tensors() - held_before
    )  # between steps, with the adapters, their moments and all the rest

    figures = torch.tensor([share, allowance, loading, stepping, held], dtype=torch.float64, device=DEVICE)
    *sizes, held = WORLD.stack(figures).amax(dim=0).tolist()
    cells = " | ".join(f"{size / MIB:.1f}" for size in sizes)
    return f"| {format} | {backend} | {packed / 1e6:.1f}M | {cells} | {held / share:.3f} |"


def bytes_in_tensors() -> int:
    """Of every storage on this rank's device that Python can reach."""
    gc.collect()
    sizes = {}
    for candidate in gc.get_objects():
        # A subclass that handles its own operations, as DTensor does, has no memory but that of other tensors.
        kind = type(candidate)
        if issubclass(kind, Tensor) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
            storage = candidate.untyped_storage()
            if storage.device == DEVICE:
                sizes[storage.data_ptr()] = storage.nbytes()
    return sum(sizes.values())


def time_steps(args: argparse.Namespace, scratch: Path) -> None:
    folder = save_llama(scratch / "time", args.hidden, args.layers)
    peer = BITSANDBYTES if HAS_BITSANDBYTES else PEFT_BF16
    say(
        f"\nA step of LoRA at rank 16 on all linear layers, with hidden size {args.hidden} and {args.layers} layers.\n"
    )
    say(f"| tokens | step | ms | ratio to {peer} | ratio to {OUR_BF16} | first loss |")
    say("|---" * 6 + "|")
    # On a CPU without bf16, every contender's matrix products are done in fp32, as the recipes do them.
    with widened_products(slow_dtypes(DEVICE)):
        for length in args.tokens:
            tokens = torch.randint(VOCAB, (1, length), generator=torch.Generator().manual_seed(0)).to(DEVICE)
            steps = contenders(folder, args.formats, tokens)
            losses = {name: step().item() for name, step in steps.items()}
            timers = {name: functools.partial(timed, step) for name, step in steps.items()}
            seconds = interleave(timers, args.rounds, warm_up=1)
            for name, own in seconds.items():
                ratios = f"{ratio(own, seconds[peer])} | {ratio(own, seconds[OUR_BF16])}"
                say(
                    f"| {length} | {name} | {1000 * statistics.median(own):.0f} | {ratios} | {losses[name]:.3f} |"
                )


def contenders(folder: Path, formats: list[str], tokens: Tensor) -> dict[str, Step]:
    def load(**options: Any) -> Any:
        base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=BF16, **options)
        return with_adapters(base, 16, "all-linear")

    steps = {}
    if HAS_BITSANDBYTES:
        nf4 = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=BF16
        )
        steps[BITSANDBYTES] = peft_step(load(quantization_config=nf4, device_map=DEVICE), tokens)
    steps[PEFT_BF16] = peft_step(load(), tokens)
    for format in (None, *formats):
        model = pw.wrap_model(load(), pw.load_policy("fp32_master", frozen_dtype=format), "single")
        steps[f"precisionwrap on {format}" if format else OUR_BF16] = our_step(model, tokens)
    return steps


def time_kernels(args: argparse.Namespace, scratch: Path) -> None:
    """Each contender allocates its result, since bitsandbytes does."""
    values = torch.randn(4 * args.hidden, args.hidden, dtype=BF16, device=DEVICE)

    def by_kernel(format: Format, codes: Tensor, scales: Tensor) -> None:
        widen(format, codes, scales, torch.empty_like(values).view(-1))

    actions: dict[str, Callable[[], object]] = {"a copy of the bf16 weights": values.clone}
    for name in args.formats:
        format = FORMATS[name]
        codes, scales = format.pack(values.view(-1))
        actions[f"{name}, our kernel"] = functools.partial(by_kernel, format, codes, scales)
        actions[f"{name}, eager"] = functools.partial(format.unpack, codes, scales, BF16)
        actions[f"{name}, packing"] = functools.partial(format.pack, values.view(-1))
    if HAS_BITSANDBYTES:
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        theirs = quantize_4bit(values, blocksize=RUN, quant_type="nf4")
        actions["nf4, bitsandbytes' kernel"] = functools.partial(dequantize_4bit, *theirs)
    seconds = interleave({name: functools.partial(timed, act) for name, act in actions.items()}, args.rounds)

    say(f"\n| {values.numel() / 1e6:.1f}M weights | ns a weight | ratio to a copy |\n|---|---|---|")
    for name, own in seconds.items():
        each = 1e9 * statistics.median(own) / values.numel()
        say(f"| {name} | {each:.3g} | {ratio(own, seconds['a copy of the bf16 weights'])} |")


MODES = {"memory": memory, "time": time_steps, "kernel": time_kernels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("modes", nargs="+", choices=MODES)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--backends", nargs="+", help="for memory; the default is both FSDPs, or single")
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32, 256], help="in a step, for time")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if WORLD.size > 1 and args.modes != ["memory"]:
        parser.error("time and kernel are for one process. Leave torchrun out.")
    warnings.filterwarnings(
        "error", "The kernel that widens"
    )  # the eager code must not be timed as the kernel
    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        for mode in args.modes:
            MODES[mode](args, Path(scratch))


if __name__ == "__main__":
    main()
