"""Tiny runs of Trainer and of trl's trainers, built as users build them."""

import contextlib
import io
import os
import warnings

import datasets
import peft
import tokenizers
import torch
import transformers as hf
import trl
from accelerate.state import AcceleratorState

from tests.exports import on_rank_0
from tests.helpers import DEVICE, rank, world_size
from tests.zoo import llama

WORDS = ["<pad>", "<end>", "<unknown>", *(f"w{index}" for index in range(29))]
KINDS = ("plain", "sft", "sft_lora", "dpo", "dpo_lora")


class StayOnHost(trl.SFTConfig):
    place_model_on_device = False


def tokenizer():
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unknown>")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<end>")


def model(dtype=torch.float32, **options):
    torch.manual_seed(0)
    return llama(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, bos_token_id=None, **options).to(
        dtype
    )


def rows(kind, count, seed):
    generator = torch.Generator().manual_seed(seed)

    def ids():
        return torch.randint(
            3, len(WORDS), (int(torch.randint(3, 9, (), generator=generator)),), generator=generator
        ).tolist()

    def text():
        return "".join(f" {WORDS[index]}" for index in ids())

    columns = {"sft": ["prompt", "completion"], "dpo": ["prompt", "chosen", "rejected"], "grpo": ["prompt"]}
    if kind == "plain":
        return datasets.Dataset.from_list([{"input_ids": ids()} for _ in range(count)])
    return datasets.Dataset.from_list([{name: text() for name in columns[kind]} for _ in range(count)])


def build(kind, folder, *, net=None, cls=None, trainer_options=None, stay_on_host=False, **options):
    """A trainer on this group of ranks, which accelerate takes to have been started by torchrun."""
    os.environ.update(RANK=str(rank()), WORLD_SIZE=str(world_size()), LOCAL_WORLD_SIZE=str(world_size()))
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1", TQDM_DISABLE="1")
    AcceleratorState._reset_state(reset_partial_state=True)
    datasets.disable_progress_bars()
    hf.logging.disable_progress_bar()
    options = {
        "output_dir": str(folder), "use_cpu": DEVICE.type == "cpu", "bf16": False, "report_to": [],
        "max_steps": 3, "learning_rate": 1e-2, "weight_decay": 0.1, "warmup_steps": 1, "max_grad_norm": 0.5,
        "per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 2,
        "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False,
        **options,
    }  # fmt: skip
    kind, _, adapter = kind.partition("_")
    given = {
        "train_dataset": rows(kind, 32, 0),
        "eval_dataset": rows(kind, 8, 1),
        "processing_class": tokenizer(),
    }
    given |= {"model": model() if net is None else net, **(trainer_options or {})}
    if options.get("precompute_ref_log_probs"):  # trl shares its scores through a file beside the data
        for name in ("train_dataset", "eval_dataset"):
            on_rank_0(given[name].save_to_disk, folder / name)
            given[name] = datasets.load_from_disk(folder / name)
    if adapter:
        given["peft_config"] = peft.LoraConfig(
            r=4, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM"
        )
    torch.manual_seed(1)  # for the adapters
    if kind == "plain":
        collator = hf.DataCollatorForLanguageModeling(given["processing_class"], mlm=False)
        trainer = (cls or hf.Trainer)(args=hf.TrainingArguments(**options), data_collator=collator, **given)
    elif kind == "sft":
        args = (StayOnHost if stay_on_host else trl.SFTConfig)(**options)
        trainer = trl.SFTTrainer(args=args, **given)
    elif kind == "dpo":
        reference = None if adapter else model(given["model"].dtype)
        trainer = trl.DPOTrainer(args=trl.DPOConfig(**options), ref_model=reference, **given)
    else:
        args = trl.GRPOConfig(num_generations=2, max_completion_length=5, **options)
        trainer = trl.GRPOTrainer(args=args, reward_funcs=length_reward, **given)
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def length_reward(completions, **_):
    return [float(len(text)) for text in completions]


def train(trainer, **options):
    """Every logged loss and gradient norm, and then the evaluation loss."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        trainer.train(**options)
        history = [
            entry[key] for entry in trainer.state.log_history for key in ("loss", "grad_norm") if key in entry
        ]
        return [*history, trainer.evaluate()["eval_loss"]]
