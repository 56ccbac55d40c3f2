"""Long context: a rank's activations, a step beside data parallelism, and packed rows beside a dense mask.

torchrun --standalone --nproc-per-node 2 -m scripts.benchmarks.context [memory] [time]
python -m scripts.benchmarks.context [packing] [llama]

All the ranks form one context group. `llama` measures nothing: it calculates for Llama 3.1 8B.
"""

import argparse
import functools
import statistics
from typing import Any

import torch
import transformers
from torch import Tensor

import precisionwrap as pw
from precisionwrap.ranks.startup import connect
from scripts.benchmarks import common
from scripts.benchmarks.common import interleave, ratio, say, timed
from tests.context.cases import saved_bytes

MIB, GIB = 2**20, 2**30


def llama(args: argparse.Namespace) -> Any:
    """With Llama 3's four query heads to each head of keys."""
    config = common.llama(args.hidden, 1).config
    config.num_hidden_layers, config.num_attention_heads = args.layers, max(16, args.hidden // 128)
    config.num_key_value_heads = config.num_attention_heads // 4
    config.head_dim = args.hidden // config.num_attention_heads
    return transformers.LlamaForCausalLM(config)


def rows(args: argparse.Namespace, count: int, document: int | None) -> dict[str, Tensor]:
    """`document` is the mean length of the examples in a packed row."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(common.VOCAB, (count, args.tokens), generator=generator)
    inputs = {"input_ids": ids, "labels": ids}
    if document is not None:
        index = torch.arange(args.tokens)
        opens = torch.rand(ids.shape, generator=generator) < 1 / document
        inputs["position_ids"] = index - (opens * index).cummax(1).values
    return {name: value.to(args.world.device) for name, value in inputs.items()}


def memory(args: argparse.Namespace) -> None:
    ranks = args.world.size
    say(f"| row | saved by one process, MiB | by a rank of {ranks} | that times {ranks}, as a ratio |")
    say("|---|---|---|---|")
    for name, document in {"one example": None, "packed": args.document}.items():
        saved = []
        for context in (1, ranks):
            model = pw.wrap_model(llama(args), args.policy, pw.BackendConfig("ddp", context=context))
            saved.append(max(args.world.gather(saved_bytes(model, rows(args, 1, document)))) / MIB)
        say(f"| {name} | {saved[0]:.1f} | {saved[1]:.1f} | {saved[1] * ranks / saved[0]:.3f} |")


def stepper(args: argparse.Namespace, context: int, batch: dict[str, Tensor]) -> Any:
    model = pw.wrap_model(llama(args), args.policy, pw.BackendConfig("fsdp2", context=context))
    optimizer = pw.wrap_optimizer(torch.optim.AdamW(model.parameters(), lr=1e-5), model)
    index, count = pw.data_split(model)
    mine = {name: value[index::count] for name, value in batch.items()}

    def step() -> None:
        optimizer.backward(model(**mine).loss)
        optimizer.step()
        optimizer.zero_grad()

    return functools.partial(timed, step)


def time(args: argparse.Namespace) -> None:
    """A row for each rank: either each takes its own, or all share them all."""
    ranks = args.world.size
    say("| rows | data parallel, s | with context, s | ratio (quartiles) |\n|---|---|---|---|")
    for name, document in {"one example each": None, "packed": args.document}.items():
        batch = rows(args, ranks, document)
        steps = {"data": stepper(args, 1, batch), "context": stepper(args, ranks, batch)}
        seconds = interleave(steps, args.rounds, warm_up=1)
        medians = " | ".join(f"{statistics.median(values):.2f}" for values in seconds.values())
        say(f"| {name} | {medians} | {ratio(seconds['context'], seconds['data'])} |")


def packing(args: argparse.Namespace) -> None:
    """Forward and backward on one process, beside the same model without `wrap_model`."""
    dtype = pw.load_policy(args.policy).compute_dtype
    models = {
        "dense": llama(args).to(args.world.device, dtype),
        "ours": pw.wrap_model(llama(args).to(dtype), args.policy),
    }
    say("| tokens in an example | saved with the dense mask, MiB | without | time, as a ratio (quartiles) |")
    say("|---|---|---|---|")
    for document in (args.document // 8, args.document):
        batch = rows(args, 1, document)
        saved = " | ".join(f"{saved_bytes(model, batch) / MIB:.1f}" for model in models.values())
        passes = {name: functools.partial(one_pass, model, batch) for name, model in models.items()}
        seconds = interleave(passes, args.rounds, warm_up=1)
        say(f"| about {document} | {saved} | {ratio(seconds['ours'], seconds['dense'])} |")


def one_pass(model: Any, batch: dict[str, Tensor]) -> float:
    model.zero_grad()
    return timed(lambda: model(**batch).loss.backward())


def llama_8b(_: argparse.Namespace) -> None:
    """One row of 131,072 tokens on eight cards, under bf16_sr with activations=recompute."""
    tokens, ranks, blocks, weights = 131_072, 8, 32, 8_030_261_248
    hidden, keys, inner = 4096, 1024, 14_336  # the widths of a token's state, of its keys, and inside the MLP
    mine, to_others = tokens // ranks, (ranks - 1) / ranks

    trades = blocks * mine * 2 * (2 * hidden + 2 * keys) * to_others  # queries, keys, values and the result
    # Two fp32 norms and their outputs, attention's inputs and output, that again after its trade, and the MLP.
    one_block = mine * (2 * 10 * hidden + 2 * (hidden + 2 * keys) + 2 * 2 * hidden + 2 * 4 * inner)
    whole_states = tokens * hidden * 2
    sent = {
        "attention's trades: forward, recomputed and backward": 3 * trades,
        "joining the decoder's output, and its gradient": 2 * whole_states * to_others,
        "FSDP's two all-gathers in bf16 and its reduce-scatter in fp32": (2 + 2 + 4) * weights * to_others,
    }
    held = {
        "weights, gradients and AdamW's state": 8 * weights / ranks,
        "each block's input": blocks * mine * hidden * 2,
        "the block that backward is in": one_block,
        "for a moment, the whole sequence's states, three times": 3 * whole_states,
    }
    for title, sizes in {"a rank sends in a step": sent, "a rank holds": held}.items():
        say(f"| {title} | GiB |\n|---|---|")
        for name, size in (sizes | {"in all": sum(sizes.values())}).items():
            say(f"| {name} | {size / GIB:.1f} |")
        say()


PARTS = {"memory": memory, "time": time, "packing": packing, "llama": llama_8b}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=list(PARTS))
    parser.add_argument("--policy", default="fp32")
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--document", type=int, default=512, help="the mean length of a packed example")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    args.world = connect()
    for part in args.parts:
        PARTS[part](args)
        say()


if __name__ == "__main__":
    main()
