# Stability-gap paper, Figure 7: joint training, and the 5,000 exemplars that its script uses.
name: gap-joint
data: {name: cifar100, augment: resized_crop, pad: 4}
scenario: {tasks: 10}
model: {backbone: resnet18, head_init: zeros}
memory: {total: 5000, rounding: ceil}
training: {epochs: 100, batch_size: 128, lr: 0.1, schedule: linear, momentum: 0, weight_decay: 0}
seeds: [0, 1, 2]
variants:
  joint: {method: joint, memory: {}}
  replay-5000: {}
