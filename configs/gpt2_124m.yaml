# Pretrains GPT-2's 124M model on a v5e-16. It reads 10 billion tokens, half a million in each step.
# Put your own bucket in place of my-bucket. docs/guides/tpus.md shows every step. To make the data:
#   jaxresume prepare '/data/corpus/*.jsonl.zst' --out gs://my-bucket/tokens --tokenizer openai-community/gpt2 --eval-fraction 0.001
run_dir: gs://my-bucket/runs/gpt2_124m
task: {name: gpt, layers: 12, heads: 12, width: 768, vocab_size: 50304}
data:
  train: gs://my-bucket/tokens/train
  eval: gs://my-bucket/tokens/eval
  sequence_length: 1024
  batch_size: 512
  tail: carry
train:
  steps: 19000
  microbatch_size: 64
  precision: bfloat16
  hang_timeout: 15m
optimizer:
  name: adamw
  learning_rate: 6e-4
  b2: 0.95
  weight_decay: 0.1
  decay_only_matrices: true
  schedule: cosine
  warmup_steps: 700
  final_learning_rate: 6e-5
  clip_norm: 1.0
checkpoint:
  every: 5m
  every_epochs: null
  keep_every_steps: 5000
eval:
  every_steps: 500
log:
  tensorboard: true
