# The gap where the data does not change, after Kamath et al. (2024): two shares of CIFAR-10.
# `union` trains task 2 on both shares. The training settings are ours.
name: homogeneous-cifar10
data: {name: cifar10, augment: crop_flip, pad: 4}
model: resnet18_slim
method: finetune
memory: {total: 0}
training: {epochs: 50, batch_size: 64, lr: 0.01, schedule: constant}
evaluation: {classifiers: [head, nmc], first_steps: 200, every_steps: 50, step_test_per_class: 200, step_train_per_class: 100}
seeds: [0, 1, 2]
variants:
  50-50: {scenario: {name: homogeneous, shares: [0.5, 0.5]}}
  75-25: {scenario: {name: homogeneous, shares: [0.75, 0.25]}}
  union: {scenario: {name: homogeneous, shares: [0.5, 0.5], cumulative: true}}
