"""Check that NF4's codes, scales and values equal bitsandbytes' on every weight of a published model.

    python -m scripts.sweeps.nf4 [MODEL]

Each tensor is checked in bf16, fp16 and fp32, through the kernel. Packing its values must give the same codes again.
"""

import argparse
import sys

import torch
import transformers
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from torch import Tensor

from precisionwrap.packed.formats import FORMATS, RUN
from precisionwrap.packed.widen import widen
from precisionwrap.tools import connect

NF4 = FORMATS["nf4"]


def count_differences(weight: Tensor) -> Tensor:
    """In the bytes of codes, the scales, the values, and the bytes that the values pack to."""
    codes, scales = NF4.pack(weight.view(-1))
    values = torch.empty_like(weight).view(-1)
    widen(NF4, codes, scales, values)
    their_codes, state = quantize_4bit(weight.view(-1, RUN), blocksize=RUN, quant_type="nf4")
    pairs = [
        (codes, their_codes),
        (scales, state.absmax),
        (values, dequantize_4bit(their_codes, state)),
        (codes, NF4.pack(values)[0]),
    ]
    return torch.stack([(ours != other.view(-1)).sum() for ours, other in pairs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_pretrained(parser.parse_args().model, dtype="auto")
    weights = [param.detach() for param in model.parameters() if param.numel() % RUN == 0]
    device, failed = connect().device, False
    print(
        f"{len(weights)} tensors hold {sum(map(torch.numel, weights)):,} of {model.num_parameters():,} weights."
    )
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        counts = sum(count_differences(weight.to(device, dtype)) for weight in weights).tolist()
        print(
            "{}: {} codes, {} scales and {} values differ, and {} codes when packed again.".format(
                dtype, *counts
            )
        )
        failed |= any(counts)
    sys.exit(failed)


if __name__ == "__main__":
    main()
