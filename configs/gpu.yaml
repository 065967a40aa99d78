# Pretrains a GPT of 30M parameters on one GPU. For spot machines, see docs/guides/spot-gpus.md.
# To make the data:
#   jaxresume prepare 'corpus/*.jsonl' --out data/tokens --tokenizer openai-community/gpt2 --eval-fraction 0.01
run_dir: runs/gpu
task: {name: gpt, layers: 6, heads: 6, width: 384, vocab_size: 50304}
data:
  train: data/tokens/train
  eval: data/tokens/eval
  sequence_length: 512
  batch_size: 64
  tail: carry
train:
  steps: 5000
  microbatch_size: 16
  precision: bfloat16
optimizer:
  name: adamw
  learning_rate: 1e-3
  b2: 0.95
  weight_decay: 0.1
  decay_only_matrices: true
  schedule: cosine
  warmup_steps: 200
  final_learning_rate: 1e-4
  clip_norm: 1.0
checkpoint:
  every: 2m
  every_epochs: null
eval:
  every_steps: 500
log:
  tensorboard: true
