# Teaches a small chat model to answer like a ship's captain, with LoRA on a float8 base:
#   fp8dist train chat
#   fp8dist export runs/chat --out captain
# For your own conversations, add data.files=mine.jsonl and raise data.sequence_length.
output_dir: runs/chat

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  files: chat.jsonl
  field: messages
  sequence_length: 128

float8:
  recipe: rowwise

lora:
  rank: 8

train:
  steps: 20
  global_batch_size: 2

optimizer:
  lr: 1e-3
  warmup_steps: 2
  weight_decay: 0

validation:
  sequences: 2

log:
  every: 4
