# Stability-gap paper, Tables 1 and 2: ImageNet-100 in 5 and 10 tasks.
name: gap-imagenet100
data: imagenet100
scenario: {tasks: 10}
model: {backbone: resnet18, head_init: zeros}
memory: {total: 2000, rounding: ceil}
training: {epochs: 100, batch_size: 128, lr: 0.1, schedule: linear, momentum: 0, weight_decay: 0}
seeds: [0, 1, 2]
sweep: {scenario.tasks: [5, 10]}
