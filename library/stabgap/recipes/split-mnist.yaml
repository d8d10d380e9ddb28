# Weighted ER on Split-MNIST, scored after every update, as in De Lange et al. (2023).
name: split-mnist
data: mnist
scenario: {tasks: 5, class_order: natural}
model: mlp
method: {name: er, stream_weight: 0.3}
memory: {total: 2000, selection: random}
training: {epochs: 10, batch_size: 256, lr: 0.01, schedule: constant, weight_decay: 0}
evaluation: {classifiers: [head, nmc], every_steps: 1, step_test_per_class: 500, step_train_per_class: 200}
seeds: [0, 1, 2, 3, 4]
