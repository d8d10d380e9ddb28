# Rotated MNIST in steps of 10°, 30°, 60° and 80°: the gap against the size of the shift.
# The angles are those of De Lange et al. (2023). They publish no settings, so these are ours.
name: rotated-mnist
data: mnist
model: mlp
method: {name: er, stream_weight: 0.5}
memory: {total: 3000, selection: random}
training: {epochs: 3, batch_size: 256, lr: 0.05, schedule: constant, weight_decay: 0}
evaluation: {first_steps: 50, every_steps: 25, step_test_per_class: 100, step_train_per_class: 100}
seeds: [0, 1, 2]
variants:
  10°: {scenario: {name: domain, rotations: [0, 10, 20]}}
  30°: {scenario: {name: domain, rotations: [0, 30, 60]}}
  60°: {scenario: {name: domain, rotations: [0, 60, 120]}}
  80°: {scenario: {name: domain, rotations: [0, 80, 160]}}
