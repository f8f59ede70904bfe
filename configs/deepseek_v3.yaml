# DeepSeek-V3 from scratch on 1,024 GPUs, without its layer for multi-token prediction. To see what
# it needs, on any machine and with no download:
#   fp8dist plan configs/deepseek_v3.yaml --world-size 1024 --expert-load 1.5
# To train it, add data.files and data.tokenizer.
output_dir: runs/deepseek_v3

model:
  config:
    model_type: deepseek_v3
    vocab_size: 129280
    hidden_size: 7168
    intermediate_size: 18432
    moe_intermediate_size: 2048
    n_routed_experts: 256
    n_shared_experts: 1
    num_experts_per_tok: 8
    n_group: 8
    topk_group: 4
    routed_scaling_factor: 2.5
    num_hidden_layers: 61
    first_k_dense_replace: 3
    num_attention_heads: 128
    num_key_value_heads: 128
    q_lora_rank: 1536
    kv_lora_rank: 512
    qk_nope_head_dim: 128
    qk_rope_head_dim: 64
    v_head_dim: 128
    max_position_embeddings: 4096

data:
  sequence_length: 4096

float8:
  recipe: blockwise

parallel:
  ep: 64

train:
  steps: 100_000
  global_batch_size: 3072
  micro_batch_size: 1
  activation_checkpointing: true

optimizer:
  lr: 2.2e-4
  warmup_steps: 2000
  router_bias_rate: 0.001
