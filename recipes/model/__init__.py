"""The Hugging Face model and its tokenizer: loading, adapters, activation checkpointing and compiling."""
