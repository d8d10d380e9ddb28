# Hsu et al.'s Split MNIST table (2018), task-incremental: five tasks of two digits.
name: table-split-mnist-task
data: {name: mnist, border: 2, mean: [0.1], std: [0.2752]}
scenario: {name: task, tasks: 5, class_order: natural}
model: {backbone: mlp, hidden: 400}
training: {epochs: 4, batch_size: 128, optimizer: adam, optimizer_state: keep, lr: 0.001,
           schedule: constant, momentum: 0, weight_decay: 0}
evaluation: {classifiers: [head], every_epochs: 4, first_steps: 0}
keep_weights: none
seeds: [0, 1, 2, 3, 4]
variants:
  adam: {method: finetune, memory.total: 0}
  sgd: {method: finetune, memory.total: 0, training: {optimizer: sgd, lr: 0.01}}
  # Their penalty has no ½, so their 400 is 800.
  ewc: {method: {name: ewc, strength: 800, decay: 1, accumulate: sum, fisher: prediction,
                 fisher_cap: null, anchor_head: true}}
  si: {method: {name: si, strength: 300, damping: 0.1, anchor_head: true}}
  mas: {method: {name: mas, strength: 1, anchor_head: true}}
  rehearsal-1100: {method: finetune, memory: {total: 1100, oversample: true}}
  rehearsal-4400: {method: finetune, memory: {total: 4400, oversample: true}}
  gem-1100:
    method: {name: gem, margin: 0.5, reference_size: 1100, replay: true}
    memory: {total: 1100, selection: random, oversample: true}
    training: {optimizer: sgd, lr: 0.01}
  # Its last task is their offline training: a new network, on all ten digits.
  offline: {method: retrain, training.optimizer_state: reset}
