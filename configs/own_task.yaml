# Trains the model, the loss and the data that examples/own_task.py defines.
run_dir: runs/own_task
task: {name: examples/own_task.py:make_task, width: 64}
data: {batch_size: 64}
train: {epochs: 5}
optimizer: {name: adamw, learning_rate: 1e-2}
checkpoint: {every: 1m}
