# The demo as a mixture of experts. Nothing is downloaded, and it trains on CPUs.
# Try: fp8dist train configs/tiny_moe.yaml parallel.ep=2
output_dir: runs/tiny_moe

model:
  config:
    model_type: qwen3_moe
    vocab_size: 256
    hidden_size: 128
    moe_intermediate_size: 128
    num_experts: 4
    num_experts_per_tok: 2
    norm_topk_prob: true
    router_aux_loss_coef: 0.01
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 4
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
