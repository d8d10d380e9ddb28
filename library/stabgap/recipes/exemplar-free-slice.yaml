# FeTrIL and PASS beside fine-tuning, all without memory: a small CNN on a slice of CIFAR-100.
name: exemplar-free-slice
data: {name: cifar100, size: 16, pad: 2, train_per_class: 150, test_per_class: 50}
scenario: {classes: 25, first_task_classes: 10, tasks: 4}
model: small
memory: {total: 0}
training: {epochs: 9, first_task_epochs: 20, batch_size: 64}
evaluation: {classifiers: [head, nmc], every_epochs: 3}
seeds: [0, 1, 2]
variants:
  finetune: {method: finetune}
  finetune-new: {method: finetune, training.softmax: new}
  fetril: {method: {name: fetril, later_epochs: 9}}
  pass: {method: pass}
