"""The model's tokenizer, with a chat template whether or not it came with one."""

import json
from pathlib import Path
from typing import Any

from recipes.config import ModelConfig
from recipes.data.files.decoding import open_text
from recipes.data.tokens import plain_template
from recipes.errors import RecipeError, explained
from recipes.model.hub import fetching, require_reachable

MAX_TEMPLATE_FILE_BYTES = 16 * 2**20  # a tokenizer_config.json may list many tokens

_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".json", ".txt")


def load_tokenizer(config: ModelConfig, chat_template: str | None = None) -> Any:
    """`chat_template` is a file or a model's name, and replaces the tokenizer's own.

    The tokenizer is exported with the model, so that prompts are later written as they were in training.
    """
    from transformers import AutoTokenizer

    if config.name is None:
        tokenizer = byte_tokenizer()
    else:
        with fetching(config):
            require_reachable(config.name, config.revision)
            # Mistral's own format has no Jinja template to find targets with.
            tokenizer = AutoTokenizer.from_pretrained(config.name, mistral_format=False, **config.hub_options)
        # Without its files, transformers makes an empty tokenizer of the model's kind.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise RecipeError(f"model.name is {config.name!r}, which has no tokenizer. Save one beside it.")
    if chat_template is not None:
        tokenizer.chat_template = load_chat_template(chat_template)
    elif tokenizer.chat_template is None:
        tokenizer.chat_template = plain_template(tokenizer)
    return tokenizer


def load_chat_template(name: str) -> str | dict[str, str]:
    """A template, or a model's several templates by their names."""
    path, setting = Path(name), f"dataset.chat_template is {name[:200]!r}"
    if "{%" in name or "{{" in name:
        raise RecipeError(f"{setting}, which is a template's own text. Save it in a file, and name that.")
    if path.is_file():
        template = _read_template(path, setting)
    elif path.is_dir() or (path.suffix not in _TEMPLATE_SUFFIXES and not name.startswith((".", "/"))):
        template = _template_of_model(name, setting)
    else:
        raise RecipeError(f"{setting}, and there is no such file. Check the path.")
    sources = template.values() if isinstance(template, dict) else [template]
    if not all(isinstance(source, str) and "messages" in source for source in sources):
        raise RecipeError(
            f"{setting}, which holds no chat template. Name a Jinja file, or a model that has one."
        )
    return template


def _read_template(path: Path, setting: str) -> Any:
    """From a Jinja file, or from the JSON in which models keep theirs."""
    if path.stat().st_size > MAX_TEMPLATE_FILE_BYTES:
        raise RecipeError(
            f"{setting}, which is over {MAX_TEMPLATE_FILE_BYTES // 2**20} MiB. Is it a template?"
        )
    text = "".join(open_text(str(path)).lines())
    if path.suffix != ".json":
        return text
    with explained(f"{setting}, which is not a tokenizer's JSON", "Check the file.", Exception):
        template = json.loads(text).get("chat_template")
        return (
            {each["name"]: each["template"] for each in template} if isinstance(template, list) else template
        )


def _template_of_model(name: str, setting: str) -> Any:
    from transformers import AutoTokenizer

    with explained(f"{setting}, which is no file, nor a model that loads", "Check the name.", Exception):
        require_reachable(name)
        return AutoTokenizer.from_pretrained(
            name, mistral_format=False, trust_remote_code=False
        ).chat_template


def byte_tokenizer() -> Any:
    """For a random model: a start and an end token, then one for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    tokens = ["<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A", special_tokens=[(tokens[0], 0)])
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=tokens[0], eos_token=tokens[1])
