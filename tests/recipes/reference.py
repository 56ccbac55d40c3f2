"""The recipe again in plain torch: one example at a time, with no padding, batches or wrappers."""

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.recipes.conftest import PAIRS

_ORDER = np.random.RandomState(0).permutation(len(PAIRS))
HELD_OUT, TRAIN = ([PAIRS[i] for i in sorted(part)] for part in (_ORDER[:5], _ORDER[5:]))


def pair_at(position):
    """Saved runs hold a position in this order, so it must never change."""
    epoch, at = divmod(position, len(TRAIN))
    random = np.random.RandomState(np.random.SeedSequence([0, epoch]).generate_state(4))
    return TRAIN[random.permutation(len(TRAIN))[at]]


def mean_loss(model, tokenizer, pairs):
    losses = []
    for question, answer in pairs:
        prompt = tokenizer(question + "\n").input_ids
        reply = [*tokenizer(answer, add_special_tokens=False).input_ids, tokenizer.eos_token_id]
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        losses.append(F.cross_entropy(logits.float(), torch.tensor(reply), reduction="none"))
    return torch.cat(losses).mean()


def train(folder, steps, rows=4, lr=3e-3):
    """Each step's loss and gradient norm at a constant rate, and the held-out loss at the end."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.01), (1, 0.0))
    ]
    optimizer, losses, norms = torch.optim.AdamW(groups, lr), [], []
    for step in range(steps):
        loss = mean_loss(model, tokenizer, [pair_at(step * rows + i) for i in range(rows)])
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms, mean_loss(model, tokenizer, HELD_OUT).item()


def assert_follows(run, expected):
    losses, norms, held_out = expected
    np.testing.assert_allclose(run.summary["held_out_loss_after"], held_out, rtol=0, atol=1e-4)
    np.testing.assert_allclose(run.column("loss"), losses, rtol=0, atol=1e-4)
    np.testing.assert_allclose(run.column("grad_norm"), norms, rtol=0, atol=1e-4)


STEPS = 4
PLAIN = f"policy=fp32 schedule=constant warmup=0 max_steps={STEPS}"
