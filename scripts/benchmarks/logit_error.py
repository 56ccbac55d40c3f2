"""What rounding the logits costs a model's log-probabilities, with `keep_fp32.outputs` and without.

    python -m scripts.benchmarks.logit_error [--model NAME] [--tokens N]

The text is the start of Python's documentation of its own statements. Each token's log-probability is
compared with two references: an fp64 head on the same bf16 hidden states, and the whole model in fp32.
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import precisionwrap as pw


def log_probabilities(logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return logits[0, :-1].double().log_softmax(-1).gather(1, ids[0, 1:, None].to(logits.device)).cpu()


@torch.no_grad()
def logits_of(name: str, ids: torch.Tensor, policy: pw.Policy) -> tuple[torch.Tensor, torch.Tensor]:
    """The model's logits, and the fp64 product of its head's operands."""
    model, exact = AutoModelForCausalLM.from_pretrained(name), []
    model.lm_head.register_forward_hook(
        lambda head, inputs, _: exact.append(F.linear(inputs[0].double(), head.weight.double()))
    )
    return pw.wrap_model(model, policy)(ids).logits, exact[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=512)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(
        topics["compound"], return_tensors="pt", truncation=True, max_length=args.tokens
    ).input_ids
    fp32 = log_probabilities(logits_of(args.model, ids, pw.load_policy("fp32"))[0], ids)

    print(
        "| `keep_fp32.outputs` | against an fp64 head: mean | largest | against the fp32 model: mean | largest |"
    )
    print("|---|---|---|---|---|")
    for outputs in ([], ["lm_head"]):
        logits, exact = logits_of(args.model, ids, pw.load_policy("bf16_sr", keep_fp32={"outputs": outputs}))
        ours = log_probabilities(logits, ids)
        errors = [(ours - reference).abs() for reference in (log_probabilities(exact, ids), fp32)]
        cells = [f"{value:.2g}" for error in errors for value in (error.mean(), error.max())]
        print(f"| `[{''.join(outputs)}]` | {' | '.join(cells)} |")
    apart = (logits - exact).abs().max()
    print(f"\nWith it, logits of up to {exact.abs().max():.0f} are within {apart:.2g} of the fp64 product.")


if __name__ == "__main__":
    main()
