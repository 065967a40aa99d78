# A small byte-level GPT, trained on the source of Python's own standard library.
run_dir: runs/demo
task: {name: gpt, layers: 2, heads: 4, width: 96}
data:
  train: ${stdlib}/[!u]*.py
  eval: ${stdlib}/u*.py
  sequence_length: 64
  batch_size: 16
train:
  steps: 1600
optimizer:
  name: adamw
  learning_rate: 5e-3
  schedule: cosine
  warmup_steps: 50
  final_learning_rate: 3e-4
  clip_norm: 1.0
checkpoint:
  every: 10s
eval:
  every_steps: 400
  prompt: "def "
