# The hub's files are gated. The shape is repeated here so that dry_run needs no access to them.
name: meta-llama/Llama-3.1-8B-Instruct
revision: null
trust_remote_code: false
attention: null
config:
  model_type: llama
  dtype: bfloat16
  vocab_size: 128256
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  tie_word_embeddings: false
