output_dir: run
model:
  factory: toy.py:Toy
  config: {width: 8, depth: 1}
data:
  files: text.txt
  sequence_length: 8
float8:
  recipe: recipe.yaml
train:
  start_from: first
  steps: 4
  global_batch_size: 4
optimizer:
  lr: 1e-2
  warmup_steps: 1
validation:
  every: 2
checkpoint:
  every: 2
  keep_best: true
log:
  numerics_every: 4
