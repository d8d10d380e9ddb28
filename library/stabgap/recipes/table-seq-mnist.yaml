# The DER paper's Seq-MNIST table (Buzzega et al., 2020): five tasks of two digits, in one pass.
name: table-seq-mnist
data: {name: mnist, mean: [0], std: [1]}
scenario: {tasks: 5, class_order: natural}
model: {backbone: mlp, hidden: 100, init: xavier, head_init: xavier, head_classes: all}
training: {epochs: 1, batch_size: 10, lr: 0.03, schedule: constant, momentum: 0, weight_decay: 0}
evaluation: {classifiers: [head], first_steps: 0}
keep_weights: none
seeds: [0, 1, 2, 3, 4]
# Mammoth's penalties lack EWC's ½, KD's T² and weight decay's ½, so those values are converted.
variants:
  sgd: {method: finetune, memory.total: 0}
  ewc: {method: {name: ewc, strength: 180, decay: 1, accumulate: sum, fisher: label,
                 fisher_cap: null, anchor_head: true},
        training.softmax: seen}
  si: {method: {name: si, strength: 1, damping: 0.9, anchor_head: true},
       training: {lr: 0.1, clip_value: 1, softmax: seen}}
  lwf: {method: {name: lwf, strength: 0.25, by_task: false}, model.head_classes: seen,
        training: {weight_decay: 0.001, softmax: seen, head_warmup_epochs: 1, head_warmup_lr: 0.03}}
  er-200: {method: er, memory.total: 200, training.lr: 0.01}
  er-500: {method: er, memory.total: 500, training.lr: 0.1}
  gem-200: {method: {name: gem, margin: 1}, memory: {total: 200, selection: by_task}, training.lr: 0.01}
  gem-500: {method: {name: gem, margin: 0.5}, memory: {total: 500, selection: by_task}}
  agem-200: {method: {name: agem, reference_size: 128}, memory: {total: 200, selection: by_task},
             training.lr: 0.1}
  agem-500: {method: {name: agem, reference_size: 128}, memory: {total: 500, selection: by_task},
             training.lr: 0.1}
  icarl-200: &icarl
    method: {name: icarl, loss: sigmoid}
    model.head_classes: seen
    memory.total: 200
    training.lr: 0.1
    evaluation.classifiers: [head, {name: nmc_euclidean, fit_on: memory, label: nme}]
  icarl-500: {<<: *icarl, memory.total: 500}
  derpp-200: {method: {name: derpp, alpha: 0.2, beta: 1, replay_batch_size: 128}, memory.total: 200}
  derpp-500: {method: {name: derpp, alpha: 1, beta: 0.5}, memory.total: 500}
