# Permuted MNIST in five tasks, with the settings of rotated-mnist, scored after every update.
name: permuted-mnist
data: mnist
scenario: {name: domain, permutations: 5}
model: mlp
method: {name: er, stream_weight: 0.5}
memory: {total: 3000, selection: random}
training: {epochs: 3, batch_size: 256, lr: 0.05, schedule: constant, weight_decay: 0}
evaluation: {every_steps: 1, step_test_per_class: 100, step_train_per_class: 100}
seeds: [0, 1, 2]
