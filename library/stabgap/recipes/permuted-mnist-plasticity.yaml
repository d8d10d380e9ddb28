# Permuted MNIST in 40 tasks: a network learns each new task less well, unless it is shrunk.
# After Dohare et al. (2024), and much smaller. Read each task's own accuracy at its end.
name: permuted-mnist-plasticity
data: {name: mnist, train_per_class: 200, test_per_class: 30}
scenario: {name: domain, permutations: 40}
model: {backbone: mlp, hidden: 100, depth: 3}
memory: {total: 0}
training: {epochs: 1, batch_size: 16, optimizer: adam, lr: 0.003, weight_decay: 0,
           schedule: constant}
evaluation:
  classifiers: [head]
  metrics: [effective_rank, dormant_units, weight_norm]
  first_steps: 0
keep_weights: none
seeds: [0, 1, 2]
variants:
  plain: {}
  shrink-and-perturb: {training: {shrink: 0.6, perturb: 0.01}}
