# Pretrains a GPT of 51M parameters on a v5e-8.
# Put your own bucket in place of my-bucket. docs/guides/tpus.md shows every step. To make the data:
#   jaxresume prepare '/data/corpus/*.jsonl.zst' --out gs://my-bucket/tokens --tokenizer openai-community/gpt2 --eval-fraction 0.001
run_dir: gs://my-bucket/runs/gpt_51m
task: {name: gpt, layers: 8, heads: 8, width: 512, vocab_size: 50304}
data:
  train: gs://my-bucket/tokens/train
  eval: gs://my-bucket/tokens/eval
  sequence_length: 1024
  batch_size: 128
  tail: carry
train:
  steps: 10000
  microbatch_size: 32
  precision: bfloat16
  hang_timeout: 15m
optimizer:
  name: adamw
  learning_rate: 1e-3
  b2: 0.95
  weight_decay: 0.1
  decay_only_matrices: true
  schedule: cosine
  warmup_steps: 400
  final_learning_rate: 1e-4
  clip_norm: 1.0
checkpoint:
  every: 5m
  every_epochs: null
eval:
  every_steps: 500
log:
  tensorboard: true
