output_dir: runs/toy
model:
  factory: toy.py:Toy
  plan: toy.py:plan
data:
  sequence_length: 16
float8:
  recipe: rowwise
parallel:
  timeout: 120
train:
  steps: 8
  global_batch_size: 8
optimizer:
  lr: 3e-3
  warmup_steps: 2
  decay_until: 8
validation:
  every: 4
  sequences: 5
checkpoint:
  every: 2
