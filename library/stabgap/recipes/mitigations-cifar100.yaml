# Known ways to narrow the gap, side by side: averaged weights, NMC, A-GEM on replay, and SGM.
# The first two change only the scoring, so they are the classifiers `ema` and `nmc` of each run.
name: mitigations-cifar100
data: {name: cifar100, augment: crop_flip, pad: 4}
scenario: {tasks: 6, first_task_classes: 50}
model: resnet18_slim
memory: {total: 2000, selection: random}
training: {epochs: 30, batch_size: 128, lr: 0.05}
evaluation:
  classifiers: [head, nmc, {name: head, weights: ema, label: ema}]
  first_steps: 50
  every_steps: 25
  step_test_per_class: 20
  step_train_per_class: 20
seeds: [0, 1, 2]
variants:
  replay: {method: {name: er, stream_weight: 0.5}}
  agem: {method: {name: agem, stream_weight: 0.5, reference_size: 128}}
  sgm: {method: sgm}
