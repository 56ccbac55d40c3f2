"""Gathers that cut a gradient, each against a twin that takes only a statistic from its gather."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tests.diagnostics.cases import Case, collector
from tests.diagnostics.harness import watch_and_check_bits
from tests.diagnostics.loops import Net, cross_entropy, train
from tests.diagnostics.rank_cases import in_the_list, matching

CASES: dict[str, Case] = {}
case = collector(CASES)


def log_case(name: str, planted: bool, folder: Path) -> None:
    watch_and_check_bits(functools.partial(CASES[name].train, planted), folder)


def with_loss(loss_of: Callable[[Tensor, Tensor], Tensor]) -> nn.Module:
    return train(DistributedDataParallel(Net()), loss_of=loss_of, steps=2)


def gathered(x: Tensor) -> Tensor:
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return torch.cat(parts)


def against_all_ranks(output: Tensor, target: Tensor) -> Tensor:
    return cross_entropy(output @ gathered(output).T, target)


@case("detached-gather")
def contrastive_against_plain_loss_over_its_mean(planted: bool) -> nn.Module:
    def loss_of(output: Tensor, target: Tensor) -> Tensor:
        loss = (against_all_ranks if planted else cross_entropy)(output, target)
        parts = [torch.empty_like(loss) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, loss.detach())
        return loss / torch.stack(parts).mean()

    return with_loss(loss_of)


@case("detached-gather")
def one_gather_for_negatives_too_against_for_a_scale_only(planted: bool) -> nn.Module:
    def loss_of(output: Tensor, target: Tensor) -> Tensor:
        everyone = gathered(output)
        logits = output @ everyone.T if planted else output
        loss = cross_entropy(logits / everyone.std().clamp(min=0.1).expand(logits.shape), target)
        loss /= everyone.abs().max()
        loss.detach().view(1)  # for a log: it shares the loss's memory, and must not hide its gather
        return loss

    return with_loss(loss_of)


@case("detached-gather")
def pairs_of_losses_against_weights_from_them(planted: bool) -> nn.Module:
    def loss_of(output: Tensor, target: Tensor) -> Tensor:
        losses = F.cross_entropy(output, target, reduction="none")
        everyone = gathered(losses.detach())
        if planted:
            return (losses[:, None] - everyone).relu().mean()
        weights = everyone.softmax(0).chunk(2)[dist.get_rank()]
        hard = (losses > everyone.quantile(0.3)).float()
        return ((losses - everyone.mean()) * weights * hard).sum()

    return with_loss(loss_of)


@case("detached-gather")
def batch_norm_by_hand_against_a_detached_centre(planted: bool) -> nn.Module:
    def loss_of(output: Tensor, target: Tensor) -> Tensor:
        everyone = gathered(output if planted else output.detach())
        return cross_entropy((output - everyone.mean(0)) / everyone.std(dim=0, keepdim=True), target)

    return with_loss(loss_of)


@case("detached-gather")
def sum_of_means_against_of_detached_means(planted: bool) -> nn.Module:
    def loss_of(output: Tensor, target: Tensor) -> Tensor:
        mean = output.mean(0)
        parts = [torch.empty_like(mean) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, mean if planted else mean.detach())
        return cross_entropy(output - sum(parts) / len(parts), target)

    return with_loss(loss_of)


@case("detached-gather")
def mean_of_each_example_against_mean_over_examples(planted: bool) -> nn.Module:
    def loss_of(output: Tensor, target: Tensor) -> Tensor:
        tokens = torch.stack([output, output.tanh()] * 16, dim=1)
        everyone = gathered(tokens.detach())
        return cross_entropy(output @ everyone.mean(1 if planted else 0).T, target)

    return with_loss(loss_of)


@case("detached-gather")
def term_that_trains_nothing_against_a_factor(planted: bool) -> nn.Module:
    def loss_of(output: Tensor, target: Tensor) -> Tensor:
        loss, everyone = cross_entropy(output, target), gathered(output)
        score = matching(everyone, everyone.tanh())
        return loss + 0.1 * score if planted else loss * score

    return with_loss(loss_of)


@case("detached-gather")
def gathered_penalty_against_a_loss_that_shows_its_mean(planted: bool) -> nn.Module:
    def loss_of(output: Tensor, target: Tensor) -> Tensor:
        loss, penalty = cross_entropy(output, target), output.square().mean()
        mean = gathered((penalty if planted else loss).reshape(1)).mean()
        return loss + (mean - loss.detach())

    return with_loss(loss_of)


@case("detached-gather", says="not multiplied by the number of ranks")
def mean_of_losses_put_back_against_its_detached_copy(planted: bool) -> nn.Module:
    def loss_of(output: Tensor, target: Tensor) -> Tensor:
        loss = cross_entropy(output, target)
        mean = in_the_list(loss.reshape(1)).mean()
        return mean if planted else loss / mean.detach()

    return with_loss(loss_of)


@case("detached-gather")
def gathered_rows_against_rows_picked_by_them(planted: bool) -> nn.Module:
    def loss_of(output: Tensor, target: Tensor) -> Tensor:
        everyone = gathered(output)
        nearest = (output.detach() @ everyone.T).argmin(1)
        return matching(output, everyone[nearest] if planted else output[nearest % len(output)])

    return with_loss(loss_of)


class Product(torch.autograd.Function):
    """A fused loss. Nothing has a gradient inside its forward, which must not make a statistic of it."""

    @staticmethod
    def forward(ctx, x: Tensor, other: Tensor) -> Tensor:
        ctx.save_for_backward(other.sum(0).expand_as(x))
        return (x * other.sum(0)).sum()

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.saved_tensors[0], None


@case("detached-gather")
def rows_against_a_statistic_in_a_fused_loss(planted: bool) -> nn.Module:
    def loss_of(output: Tensor, target: Tensor) -> Tensor:
        everyone = gathered(output.detach())
        return Product.apply(output, everyone if planted else everyone.std())

    return with_loss(loss_of)
