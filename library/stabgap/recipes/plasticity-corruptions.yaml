# Stability-plasticity paper, Table B: AFC and DER with a corruption for each task.
name: plasticity-corruptions
# The paper gives no severity; this is the default, 3.
data: {name: imagenet, corruptions: [gaussian_noise, contrast, pixelate, impulse_noise, blur]}
scenario: {first_task_classes: 500, tasks: 6}
model: resnet18
memory: {per_class: 20}
# The paper scores each task's end only. Lower every_epochs to watch the stability gap too.
evaluation: {classifiers: [head, nmc], every_epochs: 1000}
analysis: [probe, cka, tsne]
analysis_options: {probe_recipe: paper}
variants:
  afc:
    method: {name: afc, strength: 10, finetune_lr: 0.02}
    training: {epochs: 90, lr: 0.1, schedule: cosine, weight_decay: 0.0001}
  der:
    method: {name: der, temperature: 1, new_head: reset}
    training: {epochs: 220, warmup_epochs: 20, batch_size: 256, lr: 0.1, schedule: step,
               milestones: [60, 120, 160, 180], weight_decay: 0.0005}
