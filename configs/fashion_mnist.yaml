# A small ResNet on Fashion-MNIST (Zalando Research, MIT licence).
# On Debian and Ubuntu the data comes with: apt-get install dataset-fashion-mnist
run_dir: runs/fashion_mnist
task: {name: resnet, widths: [16, 32, 64, 96], crop: 1}
data:
  train: /usr/share/datasets/fashion-mnist/train-*
  eval: /usr/share/datasets/fashion-mnist/t10k-*
  batch_size: 64
train:
  epochs: 6
optimizer:
  name: adamw
  learning_rate: 8e-3
  weight_decay: 0.05
  decay_only_matrices: true
  schedule: linear
  warmup_steps: 300
checkpoint:
  every: 30s
log:
  tensorboard: true
