# Fine-tunes a pretrained model on your own text:
#   fp8dist train configs/smollm2.yaml data.files='my_texts/*.jsonl'
#   fp8dist export runs/smollm2 --out smollm2-fp8 --format compressed-tensors
# Without data.files it trains on the Python language reference.
output_dir: runs/smollm2

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  sequence_length: 512

float8:
  recipe: rowwise

# The model has 3 key-value heads, so parallel.tp can be 1 or 3.

train:
  steps: 200
  global_batch_size: 16
  micro_batch_size: 4

optimizer:
  lr: 5e-5
  weight_decay: 0

validation:
  every: 50

checkpoint:
  every: 50
