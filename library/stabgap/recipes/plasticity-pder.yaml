# Stability-plasticity paper, Table A: pDER at stages 2, 3 and 4.
name: plasticity-pder
data: imagenet
scenario: {first_task_classes: 500, tasks: 6}
model: resnet18
memory: {per_class: 20}
# The paper scores each task's end only. Lower every_epochs to watch the stability gap too.
evaluation: {classifiers: [head, nmc], every_epochs: 1000}
analysis: [probe, cka, tsne]
analysis_options: {probe_recipe: paper}
method: {name: pder, temperature: 1, new_head: reset}
training: {epochs: 220, warmup_epochs: 20, batch_size: 256, lr: 0.1, schedule: step,
           milestones: [60, 120, 160, 180], weight_decay: 0.0005}
sweep: {method.branch_point: [2, 3, 4]}
