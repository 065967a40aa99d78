# Teaches SmolLM2 to answer like a pirate, with LoRA, on a CPU. See docs/guides/fine-tune.md.
# The example conversations are model-written. To make the data, train and export:
#   jaxresume prepare examples/pirate_chats.jsonl --chat --out data/chats --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --eval-fraction 0.1
#   jaxresume train configs/smollm2_chat.yaml
#   jaxresume restore runs/smollm2_chat --out models/pirate --transformers
run_dir: runs/smollm2_chat
init_from: HuggingFaceTB/SmolLM2-135M-Instruct
task: {name: llama}
data:
  train: data/chats/train
  eval: data/chats/eval
  sequence_length: 128
  batch_size: 2
train:
  steps: 30
  lora: {rank: 8, alpha: 16}
optimizer:
  name: adamw
  learning_rate: 1e-3
  schedule: linear
  warmup_steps: 3
  clip_norm: 1.0
checkpoint:
  every: 30s
eval:
  every_steps: 10
  prompt: What is the capital of Germany?
