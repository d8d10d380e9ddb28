# The DER paper's Permuted MNIST table (Buzzega et al., 2020): 20 permutations, one pass over each.
name: table-permuted-mnist
data: {name: mnist, mean: [0], std: [1]}
scenario: {name: domain, permutations: 20}
model: {backbone: mlp, hidden: 100, init: xavier, head_init: xavier}
training: {epochs: 1, batch_size: 128, lr: 0.1, schedule: constant, momentum: 0, weight_decay: 0}
evaluation: {classifiers: [head], first_steps: 0}
keep_weights: none
seeds: [0, 1, 2, 3, 4]
variants:
  sgd: {method: finetune, memory.total: 0, training.lr: 0.2}
  # Mammoth's penalty has no ½, so its 0.7 is 1.4.
  ewc: {method: {name: ewc, strength: 1.4, decay: 1, accumulate: sum, fisher: label, fisher_cap: null}}
  si: {method: {name: si, strength: 0.5, damping: 1}, training.clip_value: 1}
  er-200: {method: er, memory.total: 200, training.lr: 0.2}
  er-500: {method: er, memory.total: 500, training.lr: 0.2}
  er-5120: {method: er, memory.total: 5120, training.lr: 0.2}
  gem-200: {method: gem, memory: {total: 200, selection: by_task}}
  gem-500: {method: gem, memory: {total: 500, selection: by_task}}
  gem-5120: {method: gem, memory: {total: 5120, selection: by_task}}
  agem-200: {method: {name: agem, reference_size: 128}, memory: {total: 200, selection: by_task}}
  agem-500: {method: {name: agem, reference_size: 128}, memory: {total: 500, selection: by_task}}
  agem-5120: {method: {name: agem, reference_size: 128}, memory: {total: 5120, selection: by_task}}
  derpp-200: {method: {name: derpp, alpha: 1, beta: 1}, memory.total: 200}
  derpp-500: {method: {name: derpp, alpha: 1, beta: 0.5}, memory.total: 500, training.lr: 0.2}
  derpp-5120: {method: {name: derpp, alpha: 0.5, beta: 1}, memory.total: 5120, training.lr: 0.2}
