# Rotated MNIST in steps of 80°: what SAM, and keeping the momentum, do to the fall at a switch.
name: rotated-mnist-optimizers
data: mnist
scenario: {name: domain, rotations: [0, 80, 160]}
model: mlp
method: {name: er, stream_weight: 0.5}
memory: {total: 3000, selection: random}
training: {epochs: 3, batch_size: 256, lr: 0.05, schedule: constant, weight_decay: 0}
evaluation: {classifiers: [head]}
keep_weights: none
seeds: [0, 1, 2]
variants:
  sgd: {}
  keep: {training.optimizer_state: keep}
  sam: {training.optimizer: sam}
