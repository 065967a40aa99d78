# Fine-tunes a pretrained GPT-2 on your own text. See docs/reference/pretrained.md.
# To make the data:
#   jaxresume prepare 'corpus/*.txt' --out data/tokens --tokenizer distilbert/distilgpt2 --eval-fraction 0.02
run_dir: runs/gpt2_finetune
init_from: distilbert/distilgpt2
task: {name: gpt, dropout: 0.1}
data:
  train: data/tokens/train
  eval: data/tokens/eval
  sequence_length: 256
  batch_size: 16
  packing: documents
train:
  steps: 1000
  microbatch_size: 8
optimizer:
  name: adamw
  learning_rate: 5e-5
  weight_decay: 0.01
  decay_only_matrices: true
  schedule: linear
  warmup_steps: 50
  clip_norm: 1.0
checkpoint:
  every: 2m
  keep_best: 1
eval:
  every_steps: 100
  patience: 3
log:
  tensorboard: true
