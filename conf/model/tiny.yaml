# A small random Llama that reads bytes. It needs no network.
name: null
revision: null
trust_remote_code: false
attention: null
config:
  model_type: llama
  vocab_size: 272   # 256 bytes and 2 marks, rounded up to a multiple of 16
  hidden_size: 64
  intermediate_size: 128
  num_hidden_layers: 2
  num_attention_heads: 4
  num_key_value_heads: 2
  max_position_embeddings: 8192
  attention_dropout: 0.0
  bos_token_id: 0
  eos_token_id: 1
