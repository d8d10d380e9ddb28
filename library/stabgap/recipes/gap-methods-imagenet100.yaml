# Stability-gap paper, Table 4, Figures 14 and 15: LwF, EWC and SS-IL on ImageNet-100.
name: gap-methods-imagenet100
data: imagenet100
scenario: {tasks: 10}
model: {backbone: resnet18, head_init: zeros}
memory: {total: 2000, rounding: ceil}
training: {epochs: 100, batch_size: 128, lr: 0.1, schedule: linear, momentum: 0, weight_decay: 0}
seeds: [0, 1, 2]
variants:
  lwf: {method: lwf, training.clip_norm: 1}
  ewc: {method: {name: ewc, fisher_cap: null}, training.clip_norm: 10000}
  ssil: {method: ssil, training.lr: 0.05}
