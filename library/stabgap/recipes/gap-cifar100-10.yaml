# Stability-gap paper, Tables 1 and 2, Figures 8, 9 and 11 to 13: CIFAR-100 in 10 tasks.
name: gap-cifar100-10
data: {name: cifar100, augment: resized_crop, pad: 4}
scenario: {tasks: 10}
model: {backbone: resnet18, head_init: zeros}
memory: {total: 2000, rounding: ceil}
training: {epochs: 100, batch_size: 128, lr: 0.1, schedule: linear, momentum: 0, weight_decay: 0}
seeds: [0, 1, 2]
