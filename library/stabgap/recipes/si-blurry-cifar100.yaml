# The Si-Blurry stream of Moon et al. (2023), with the network and settings of online-cifar100.
name: si-blurry-cifar100
data: {name: cifar100, augment: crop_flip, pad: 4}
scenario: {name: blurry, tasks: 5, disjoint: 0.5, blur: 0.1, stochastic: true, class_order: shuffled}
model: resnet18_slim
memory: {total: 2000, selection: reservoir}
training: {online: true, updates_per_batch: 3, batch_size: 10, lr: 0.06, momentum: 0, weight_decay: 0}
evaluation: {classifiers: [head, nmc], every_steps: 300, step_test_per_class: 20, step_train_per_class: 20}
seeds: [0, 1, 2]
variants:
  er: {method: er}
  er_ace: {method: er_ace}
