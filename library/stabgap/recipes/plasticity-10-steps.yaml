# Stability-plasticity paper, Figures A and C to E: the two 10-step settings.
name: plasticity-10-steps
data: imagenet
model: resnet18
memory: {per_class: 20}
# The paper scores each task's end only. Lower every_epochs to watch the stability gap too.
evaluation: {classifiers: [head, nmc], every_epochs: 1000}
analysis: [probe, cka, tsne]
analysis_options: {probe_recipe: paper}
sweep: {scenario: [{first_task_classes: 500, tasks: 11}, {tasks: 10}]}
# DER has no published ImageNet-1K schedule; this is its ImageNet-100 one. SS-IL shares the others'
# class order, and PODNet and AFC go without their brightness jitter.
variants:
  naive:
    method: finetune
    model.head: cosine
    model.head_scale: 24
    training: {epochs: 120, batch_size: 512, lr: 0.1, schedule: polynomial, weight_decay: 0.0001}
  icarl:
    method: icarl
    training: {epochs: 90, lr: 0.1, schedule: step, milestones: [30, 60], weight_decay: 0.0001}
  lucir:
    method: lucir
    training: {epochs: 90, lr: 0.1, schedule: step, milestones: [30, 60], weight_decay: 0.0001}
  ssil:
    method: ssil
    training: {epochs: 100, lr: 0.1, schedule: step, milestones: [40, 80], weight_decay: 0.0001}
  podnet:
    method: {name: podnet, spatial: 8, flat: 10, finetune_lr: 0.01}
    training: {epochs: 90, batch_size: 64, lr: 0.05, schedule: cosine, weight_decay: 0.0001}
  aanet:
    method: {name: aanet, plastic: false}
    training: {epochs: 90, lr: 0.1, schedule: step, milestones: [30, 60], weight_decay: 0.0001}
  afc:
    method: {name: afc, strength: 10, finetune_lr: 0.02}
    training: {epochs: 90, lr: 0.1, schedule: cosine, weight_decay: 0.0001}
  der:
    method: {name: der, temperature: 1, new_head: reset}
    training: {epochs: 220, warmup_epochs: 20, batch_size: 256, lr: 0.1, schedule: step,
               milestones: [60, 120, 160, 180], weight_decay: 0.0005}
  exploit:
    method: exploit
    memory: {}
    training: {epochs: 120, batch_size: 512, lr: 0.1, schedule: polynomial, weight_decay: 0.0001}
  pder:
    method: {name: pder, temperature: 1, new_head: reset}
    training: {epochs: 220, warmup_epochs: 20, batch_size: 256, lr: 0.1, schedule: step,
               milestones: [60, 120, 160, 180], weight_decay: 0.0005}
  oracle:
    method: retrain
    model.head: cosine
    model.head_scale: 24
    memory: {}
    training: {epochs: 120, batch_size: 512, lr: 0.1, schedule: polynomial, weight_decay: 0.0001}
