"""Hashes of the weights, a checkpoint's tensors and an export's files, after ten steps of each preset on each backend.

torchrun --standalone --nproc-per-node 2 -m scripts.sweeps.hashes > hashes.txt

Run it before and after a change that should move no bit, on one machine, and compare the two files.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import precisionwrap as pw

PRESETS = [
    "fp32", "fp32_master", "bf16_autocast", "fp16_master", "bf16_master24", "bf16_sr", "bf16_8bit", "bf16_lean",
    "bf16_pure",
]  # fmt: skip


def digest(chunks: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(chunks)).hexdigest()[:12]


def digest_tensors(tensors: Mapping[str, Tensor]) -> str:
    flat = (tensors[name].cpu().reshape(-1) for name in sorted(tensors))
    return digest(tensor.view(torch.uint8).numpy().tobytes() for tensor in flat)


def train(policy: pw.Policy, backend: str, rank: int, folder: Path) -> dict[str, Tensor]:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2
    )
    model = pw.wrap_model(transformers.LlamaForCausalLM(config), policy, backend)
    optimizer = pw.wrap_optimizer(torch.optim.AdamW(model.parameters(), lr=1e-3), model)
    torch.manual_seed(1 + rank)
    for _ in range(10):
        for is_last in (False, True):
            tokens = torch.randint(64, (2, 8))
            with pw.no_sync(model, not is_last):
                optimizer.backward(
                    model(input_ids=tokens, labels=tokens).loss, average=not policy.reproducible
                )
        optimizer.step()
        optimizer.zero_grad()
    pw.save_checkpoint(folder / "checkpoint", model, optimizer)
    pw.export(model, folder / "export", torch.bfloat16)
    return model.state_dict()


def report(backend: str, rank: int, folder: Path) -> None:
    policies = {name: pw.load_policy(name) for name in PRESETS}
    policies["bf16_sr+reproducible"] = pw.load_policy("bf16_sr", reproducible=True)
    for name, policy in policies.items():
        run = folder / backend / name
        weights = train(policy, backend, rank, run)
        if rank == 0:
            (data,) = (run / "checkpoint").glob("data-*")
            dcp_to_torch_save(data, run / "tensors.pt")
            saved = digest_tensors(torch.load(run / "tensors.pt"))
            files = digest(file.read_bytes() for file in sorted((run / "export").iterdir()))
            print(backend, name, digest_tensors(weights), saved, files, flush=True)


def main() -> None:
    dist.init_process_group()
    rank = dist.get_rank()
    folders = [tempfile.mkdtemp() if rank == 0 else ""]
    dist.broadcast_object_list(folders)
    for backend in ("ddp", "fsdp1", "fsdp2"):
        report(backend, rank, Path(folders[0]))
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        os.environ["WORLD_SIZE"] = "1"  # from here on it is one process
        report("single", rank, Path(folders[0]))
        shutil.rmtree(folders[0])


if __name__ == "__main__":
    main()
