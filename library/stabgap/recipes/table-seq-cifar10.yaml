# The DER paper's Seq-CIFAR-10 table (Buzzega et al., 2020), on ResNet-18. It needs a GPU.
name: table-seq-cifar10
data: {name: cifar10, augment: crop_flip, pad: 4}
scenario: {tasks: 5, class_order: natural}
model: {backbone: resnet18, stem: cifar, init: torch, head_classes: all}
training: {epochs: 50, batch_size: 32, lr: 0.03, schedule: constant, momentum: 0, weight_decay: 0}
evaluation: {classifiers: [head], every_epochs: 50, first_steps: 0}
keep_weights: none
seeds: [0, 1, 2, 3, 4]
# Mammoth's penalties lack EWC's ½, KD's T² and weight decay's ½, so those values are converted.
variants:
  sgd: {method: finetune, memory.total: 0, training.lr: 0.1}
  ewc: {method: {name: ewc, strength: 20, decay: 1, accumulate: sum, fisher: label,
                 fisher_cap: null, anchor_head: true},
        training.softmax: seen}
  si: {method: {name: si, strength: 0.5, damping: 1, anchor_head: true},
       training: {clip_value: 1, softmax: seen}}
  lwf: {method: {name: lwf, strength: 0.75, by_task: false}, model.head_classes: seen,
        training: {lr: 0.01, weight_decay: 0.001, softmax: seen, head_warmup_epochs: 50,
                   head_warmup_lr: 0.01}}
  er-200: {method: er, memory.total: 200, training.lr: 0.1}
  er-500: {method: er, memory.total: 500, training.lr: 0.1}
  er-5120: {method: er, memory.total: 5120, training.lr: 0.1}
  gem-200: {method: gem, memory: {total: 200, selection: by_task}}
  gem-500: {method: gem, memory: {total: 500, selection: by_task}}
  gem-5120: {method: {name: gem, reference_size: 1024}, memory: {total: 5120, selection: by_task}}
  agem-200: {method: {name: agem, reference_size: 32}, memory: {total: 200, selection: by_task}}
  agem-500: {method: {name: agem, reference_size: 32}, memory: {total: 500, selection: by_task}}
  agem-5120: {method: {name: agem, reference_size: 32}, memory: {total: 5120, selection: by_task}}
  icarl-200: &icarl
    method: {name: icarl, loss: sigmoid}
    model.head_classes: seen
    memory.total: 200
    training.lr: 0.1
    training.weight_decay: 0.00002
    evaluation.classifiers: [head, {name: nmc_euclidean, fit_on: memory, label: nme}]
  icarl-500: {<<: *icarl, memory.total: 500}
  icarl-5120: {<<: *icarl, memory.total: 5120, training.lr: 0.03}
  derpp-200: {method: {name: derpp, alpha: 0.1, beta: 0.5}, memory.total: 200}
  derpp-500: {method: {name: derpp, alpha: 0.2, beta: 0.5}, memory.total: 500}
  derpp-5120: {method: {name: derpp, alpha: 0.1, beta: 1}, memory.total: 5120}
