# The demo: a small Llama learns the Python language reference, byte by byte. Nothing is downloaded.
# It runs on 1 to 16 ranks. Try: fp8dist train configs/tiny.yaml parallel.tp=2 parallel.dp_shard=2
output_dir: runs/tiny

model:
  config:
    model_type: llama
    vocab_size: 256
    hidden_size: 128
    intermediate_size: 384
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 4
    bos_token_id: null
    eos_token_id: 0

data:
  sequence_length: 64

float8:
  recipe: rowwise

train:
  steps: 120
  global_batch_size: 16

optimizer:
  lr: 2e-3
  warmup_steps: 10
  decay_until: 120  # so that train.steps can change without changing the schedule

validation:
  every: 40
  sequences: 32

checkpoint:
  every: 60
