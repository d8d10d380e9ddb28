# Stability-gap paper, Table 3: CUB-200 and Aircraft, pretrained, with and without Slow Learner.
name: gap-fine-grained
data: {name: cub200, crop_to_box: true}
scenario: {tasks: 10}
model: {backbone: resnet18, pretrained: true, head_init: zeros}
memory: {per_class: 10}
training: {epochs: 100, batch_size: 128, lr: 0.1, schedule: linear, momentum: 0, weight_decay: 0}
seeds: [0, 1, 2]
sweep:
  data.name: [cub200, aircraft]
  training.backbone_lr_factor: [1, 0.1]
