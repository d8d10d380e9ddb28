# Stability-plasticity paper, Table C: GDumb with CutMix from a base stage.
name: plasticity-gdumb
data: {name: imagenet}
scenario: {first_task_classes: 500, tasks: 6}
model: resnet18
memory: {per_class: 20}
analysis: [probe, cka, tsne]
analysis_options: {probe_recipe: paper}
method: {name: gdumb, base_stage: true}
training: {first_task_epochs: 128, epochs: 16}
