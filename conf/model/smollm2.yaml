name: HuggingFaceTB/SmolLM2-135M-Instruct   # any causal language model, on the hub or in a folder
revision: null    # a branch, tag or commit on the hub
trust_remote_code: false   # run the Python files that come with the model
attention: null   # transformers' attn_implementation: sdpa, eager, flash_attention_2, ...
config: {}        # changes to the model's own config, as in +model.config.attention_dropout=0.1
