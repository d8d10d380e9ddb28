# Twenty methods on a slice of CIFAR-100 that a laptop can afford; the table in docs/methods.md.
name: methods-slice
data: {name: cifar100, size: 16, pad: 2, train_per_class: 150, test_per_class: 50}
scenario: {classes: 25, first_task_classes: 10, tasks: 4}
model: small
memory: {per_class: 10}
training: {epochs: 9, first_task_epochs: 20, batch_size: 64}
evaluation: {classifiers: [head, nmc], every_epochs: 3}
seeds: [0, 1, 2]
variants:
  finetune: {method: finetune}
  joint: {method: joint, memory: {}}
  # These two start again at every task, so they get more epochs.
  retrain: {method: retrain, memory: {}, training.epochs: 20}
  gdumb: {method: gdumb, training.epochs: 32, training.first_task_epochs: null,
          training.batch_size: 16, evaluation.every_epochs: 8}
  naive: {model.head: cosine, model.head_scale: 24}
  lwf: {method: lwf}
  ewc: {method: ewc}
  ssil: {method: ssil}
  icarl: {method: icarl}
  lucir: {method: lucir}
  aanet: {method: aanet}
  podnet: {method: podnet}
  afc: {method: afc}
  der: {method: der}
  pder: {method: pder}
  bic: {method: bic}
  wa: {method: wa}
  exploit: {method: exploit, memory: {}}
  er: {method: er, memory: {total: 250}}
  derpp: {method: derpp, memory: {total: 250}}
  # Why wa and exploit trail plain replay here.
  wa-nonnegative: {method: {name: wa, nonnegative: true}}
  exploit-scale-5: {method: exploit, memory: {}, model.head_scale: 5}
