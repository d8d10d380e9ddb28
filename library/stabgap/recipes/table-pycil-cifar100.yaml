# PyCIL's CIFAR-100 results on ResNet-32: ten tasks of ten classes, 2,000 exemplars. It needs a GPU.
name: table-pycil-cifar100
data: {name: cifar100, augment: crop_flip, pad: 4, brightness: 0.247,
       mean: [0.5071, 0.4867, 0.4408], std: [0.2675, 0.2565, 0.2761]}
scenario: {tasks: 10, class_order: icarl}
model: {backbone: resnet32, shortcut: zeros, head_init: lecun}
memory: {total: 2000, selection: herding}
training: {epochs: 170, batch_size: 128, lr: 0.1, momentum: 0.9, weight_decay: 0.0002,
           schedule: step, milestones: [80, 120], first_task_epochs: 200,
           first_task_milestones: [60, 120, 170], first_task_weight_decay: 0.0005}
evaluation: {classifiers: [head, nme], every_epochs: 200, first_steps: 0}
keep_weights: none
seeds: [0]
variants:
  icarl: {method: icarl, model.head: linear}
  wa: {method: wa, training.milestones: [60, 100, 140]}
  der: {method: {name: der, debias: align}, model.head_bias: true, training.milestones: [80, 120, 150]}
  bic:
    method: {name: bic, bias_epochs: 170, bias_passes: 1, bias_lr: 0.1}
    training: {milestones: [60, 100, 140], first_task_epochs: null, first_task_milestones: null,
               first_task_weight_decay: null}
  podnet:
    method: {name: podnet, spatial: 5, flat: 1, finetune_epochs: 20, finetune_lr: 0.005}
    model.shortcut: projection
    training: {epochs: 160, schedule: cosine, milestones: null, weight_decay: 0.0005, clip_value: null,
               first_task_epochs: null, first_task_milestones: null, first_task_weight_decay: null}
