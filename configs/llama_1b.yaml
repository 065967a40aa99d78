# Pretrains a model with the shape of Llama 3.2 1B. docs/performance.md says how much memory it needs.
# To make the data, and to see whether the step fits:
#   jaxresume prepare 'corpus/*.jsonl.zst' --out data/tokens --tokenizer TOKENIZER --eval-fraction 0.001
#   jaxresume plan configs/llama_1b.yaml --target v5e-8    # or h100-1
# The vocabulary of TOKENIZER must not be larger than task.vocab_size. Llama 3's is exactly that size.
run_dir: runs/llama_1b
task:
  name: llama
  layers: 16
  heads: 32
  kv_heads: 8
  width: 2048
  hidden: 8192
  vocab_size: 128256
  tie_embeddings: true
  rope_theta: 500000
  remat: true
data:
  train: data/tokens/train
  eval: data/tokens/eval
  sequence_length: 8192
  packing: masked_windows
  batch_size: 8
  tail: carry
mesh: {data: 1, fsdp: -1, tensor: 1}
train:
  steps: 100000
  precision: bfloat16
  hang_timeout: 15m
optimizer:
  name: adamw
  learning_rate: 4e-4
  b2: 0.95
  weight_decay: 0.1
  decay_only_matrices: true
  schedule: cosine
  warmup_steps: 2000
  final_learning_rate: 4e-5
  clip_norm: 1.0
checkpoint:
  every: 10m
  every_epochs: null
eval:
  every_steps: 2000
log:
  tensorboard: true
