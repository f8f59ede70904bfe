# Qwen3-30B-A3B from scratch on 32 GPUs. To see what it needs, on any machine and with no download:
#   fp8dist plan configs/qwen3_30b_a3b.yaml --world-size 32 --expert-load 1.5
# To train it, add data.files and data.tokenizer.
output_dir: runs/qwen3_30b_a3b

model:
  config:
    model_type: qwen3_moe
    vocab_size: 151936
    hidden_size: 2048
    moe_intermediate_size: 768
    num_experts: 128
    num_experts_per_tok: 8
    norm_topk_prob: true
    router_aux_loss_coef: 0.001
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    max_position_embeddings: 40960
    rope_theta: 1000000.0
    bos_token_id: 151643
    eos_token_id: 151645

data:
  sequence_length: 4096

float8:
  recipe: rowwise

parallel:
  ep: 8

train:
  steps: 100_000
  global_batch_size: 512
  micro_batch_size: 4
  activation_checkpointing: true

optimizer:
  lr: 3e-4
  warmup_steps: 2000
