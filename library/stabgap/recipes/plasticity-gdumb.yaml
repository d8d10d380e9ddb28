# Stability-plasticity paper, Table C: GDumb with CutMix from a backbone trained on the first task.
name: plasticity-gdumb
data: imagenet
scenario: {first_task_classes: 500, tasks: 6}
model: resnet18
memory: {per_class: 20}
# The paper scores each task's end only. Lower every_epochs to watch the stability gap too.
evaluation: {classifiers: [head, nmc], every_epochs: 1000}
analysis: [probe, cka, tsne]
analysis_options: {probe_recipe: paper}
method: {name: gdumb, base_stage: true}
# GDumb's epochs for ImageNet-100; the rest of its recipe is the method's default.
training: {first_task_epochs: 128, epochs: 16}
