# The hub's files are gated. The shape is repeated here so that dry_run needs no access to them.
name: meta-llama/Llama-3.1-70B-Instruct
revision: null
trust_remote_code: false
attention: null
config:
  model_type: llama
  dtype: bfloat16
  vocab_size: 128256
  hidden_size: 8192
  intermediate_size: 28672
  num_hidden_layers: 80
  num_attention_heads: 64
  num_key_value_heads: 8
  tie_word_embeddings: false
