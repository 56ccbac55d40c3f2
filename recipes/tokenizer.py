"""The model's tokenizer, with a chat template whether or not it came with one."""

from typing import Any

from recipes.config import ModelConfig
from recipes.data.tokens import plain_template
from recipes.errors import RecipeError
from recipes.hub import fetching, require_reachable


def load_tokenizer(config: ModelConfig) -> Any:
    from transformers import AutoTokenizer

    if config.name is None:
        tokenizer = byte_tokenizer()
    else:
        with fetching(config.name):
            require_reachable(config.name)
            tokenizer = AutoTokenizer.from_pretrained(config.name)
        # Without its files, transformers makes an empty tokenizer of the model's kind.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise RecipeError(f"model.name is {config.name!r}, which has no tokenizer. Save one beside it.")
    if tokenizer.chat_template is None:
        # It is exported with the model, so that prompts are later written as they were in training.
        tokenizer.chat_template = plain_template(tokenizer)
    return tokenizer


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
