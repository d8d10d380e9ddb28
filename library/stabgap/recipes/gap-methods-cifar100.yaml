# Stability-gap paper, Table 4, Figures 14 and 15: LwF, EWC and SS-IL on CIFAR-100.
name: gap-methods-cifar100
data: {name: cifar100, augment: resized_crop, pad: 4}
scenario: {tasks: 10}
model: {backbone: resnet18, head_init: zeros}
memory: {total: 2000, rounding: ceil}
training: {epochs: 100, batch_size: 128, lr: 0.1, schedule: linear, momentum: 0, weight_decay: 0}
seeds: [0, 1, 2]
# LwF and SS-IL distil with strength 1. The paper's CIFAR script passes them EWC's 10,000.
variants:
  lwf: {method: lwf, training.clip_norm: 100}
  ewc: {method: {name: ewc, fisher_cap: null}, training.clip_norm: 10000}
  ssil: {method: ssil}
