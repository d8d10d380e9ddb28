# Every method on a slice of CIFAR-100 that a laptop can afford; the table in docs/methods.md.
name: methods-slice
data: {name: cifar100, size: 16, train_per_class: 200}
scenario: {classes: 40, first_task_classes: 20, tasks: 5}
model: small
training: {epochs: 15, batch_size: 64}
evaluation: {classifiers: [head, nmc], every_epochs: 5}
seeds: [0, 1, 2]
variants:
  joint: {method: joint}
  retrain: {method: retrain}
  naive: {model.head: cosine, model.head_scale: 24}
  finetune: {method: finetune}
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
  gdumb: {method: gdumb}
  bic: {method: bic}
  wa: {method: wa}
  exploit: {method: exploit}
  er: {method: er, memory.total: 800}
  derpp: {method: derpp, memory.total: 800}
