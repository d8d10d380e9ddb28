# Stability-gap paper, Figures 5 and 6: fixed and growing memory sizes.
name: gap-memory
data: {name: cifar100, augment: resized_crop, pad: 4}
scenario: {tasks: 10}
model: {backbone: resnet18, head_init: zeros}
memory: {rounding: ceil}
training: {epochs: 100, batch_size: 128, lr: 0.1, schedule: linear, momentum: 0, weight_decay: 0}
seeds: [0, 1, 2]
variants:
  fixed: {sweep: {memory.total: [100, 500, 1000, 2000, 5000]}}
  growing: {sweep: {memory.per_class: [2, 10, 20, 50]}}
