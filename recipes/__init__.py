"""Fine-tuning recipes. Start one with `python -m recipes.full_finetune` or `recipes.lora_finetune`."""
