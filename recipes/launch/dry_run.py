"""`dry_run=true`: the plan for `nproc` ranks, from one process that loads no weights, and a look at the data."""

import itertools

from precisionwrap.tools import preview
from recipes.config import Config
from recipes.data.corpus import Corpus, Limits
from recipes.data.sources import training_sources
from recipes.data.tokens import Encoder
from recipes.errors import RecipeError, Unavailable
from recipes.model.adapters import add_adapters
from recipes.model.loading import build_empty, describe_model, position_limit
from recipes.model.tokenizer import load_chat_template, load_tokenizer
from recipes.training.optimizers import plan_optimizers

EXAMPLES_TO_CHECK = 1000


def dry_run(config: Config) -> str:
    return f"{_plan(config)}\n\n{_data(config)}"


def _plan(config: Config) -> str:
    model = build_empty(config.model, describe_model(config.model, offline=True))
    if config.lora is not None:
        model = add_adapters(model, config)
    plan = preview(
        model,
        config.policy,
        config.backend,
        config.nproc,
        config.nproc // config.replicas,
        optimizers=plan_optimizers(config.optimizer, model),
        micro_batches=config.grad_accum,
    )
    length = "whole examples" if config.max_seq_len is None else f"up to {config.max_seq_len:,} tokens"
    return (
        f"{plan}\nThat leaves out activations and the buffers of collectives. "
        f"A step takes {config.global_batch:,} rows of {length}."
    )


def _data(config: Config) -> str:
    """The report on the data's first examples. A job can be planned where its files are not at hand."""
    try:
        tokenizer = load_tokenizer(config.model)
    except RecipeError as error:
        return f"No example is shown, for want of the tokenizer: {error}"
    if config.dataset.chat_template is not None:
        tokenizer.chat_template = load_chat_template(config.dataset.chat_template)
    limits = Limits(config.max_seq_len, position_limit(describe_model(config.model, offline=True)))
    try:
        sources = training_sources(config.dataset)
    except Unavailable as error:
        return f"No example is shown, for want of the data: {error}"
    lines = []
    for source in sources:
        examples = itertools.islice(source.examples(), EXAMPLES_TO_CHECK)
        corpus = Corpus.in_memory(source.name, examples, Encoder(tokenizer, config.dataset.allow), limits)
        corpus.require_within(limits.model)
        lines += corpus.report()
        if corpus.summary.examples == EXAMPLES_TO_CHECK:
            lines.append(f"A dry run reads only the first {EXAMPLES_TO_CHECK:,} examples.")
        lines.append(corpus.preview(tokenizer))
    return "\n".join(lines)
