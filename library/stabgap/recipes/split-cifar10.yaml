# Weighted ER on Split-CIFAR10, scored after every update, as in De Lange et al. (2023).
name: split-cifar10
data: {name: cifar10, augment: none}
scenario: {tasks: 5, class_order: natural}
model: resnet18_slim
method: {name: er, stream_weight: 0.7}
memory: {total: 1000, selection: random}
training: {epochs: 10, batch_size: 256, lr: 0.1, schedule: constant, weight_decay: 0}
evaluation: {classifiers: [head, nmc], every_steps: 1, step_test_per_class: 500, step_train_per_class: 100}
seeds: [0, 1, 2, 3, 4]
