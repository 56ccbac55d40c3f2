"""A peft + trl fine-tune that knows nothing of precisionwrap: `sft.py OUTPUT_DIR ADAPTER_DTYPE`."""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

WORDS = ["<pad>", "<eos>", "quince", "medlar", "damson", "sloe", "rowan", "haw"]

words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
texts = [
    " ".join(WORDS[2 + (row + 2 * column) % 6] for column in range(5 + row % 4)) + " " for row in range(64)
]

config = LlamaConfig(
    vocab_size=len(WORDS), hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
)
model = get_peft_model(LlamaForCausalLM(config), LoraConfig(r=4, task_type="CAUSAL_LM"))
model.to(getattr(torch, sys.argv[2]))
arguments = SFTConfig(
    sys.argv[1],
    max_steps=1000,
    learning_rate=1e-5,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    use_cpu=not torch.accelerator.is_available(),
    report_to="none",
    disable_tqdm=True,
)
SFTTrainer(
    model, arguments, train_dataset=Dataset.from_dict({"text": texts}), processing_class=tokenizer
).train()
