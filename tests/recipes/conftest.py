import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from recipes.config import ModelConfig, with_defaults
from recipes.data.config import DatasetConfig
from recipes.data.sources import training_sources
from recipes.model.tokenizer import byte_tokenizer

# 45 rows to train on and 5 held out, of many lengths: no batch size divides them evenly.
PAIRS = [
    (f"Count to {n % 9 + 1}{'!' * (n // 9)}", " ".join(map(str, range(1, n % 9 + 2)))) for n in range(50)
]


def write_pairs(path, pairs):
    path.write_text("".join(json.dumps({"question": q, "answer": a}) + "\n" for q, a in pairs))
    return path


def dataset_config(**changes):
    return DatasetConfig.checked(with_defaults({"dataset": changes})["dataset"])


def read_examples(path=None, **settings):
    sources = training_sources(dataset_config(path=path, **settings))
    return [example for source in sources for example in source.examples()]


def model_config(**changes):
    return ModelConfig.checked(with_defaults({"model": changes})["model"])


def save_model(folder, kind="llama", **changes):
    """A small checkpoint in bf16, as the hub has them."""
    shape = {"vocab_size": 272, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **shape | changes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_API_KEY", "WANDB_MODE", "HYDRA_FULL_ERROR"):
        monkeypatch.delenv(name, raising=False)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR"):  # nobody's account is at hand
        monkeypatch.setenv(name, str(tmp_path / f".{name.lower()}"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


@pytest.fixture
def offline(monkeypatch):
    """A dry run then asks the hub for no tokenizer."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("data") / "count.jsonl", PAIRS)


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("pretrained"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def base(data, pretrained):
    """The arguments that most runs start with. A later one for the same key wins."""
    dataset = f"dataset.path={data} dataset.cache_dir={data.parent}/tokens"
    return f"model.name={pretrained} {dataset} optimizer.lr=3e-3 sample_tokens=3"
