# Online ER as in the survey of Soutif-Cormerais et al. (2023): one pass over CIFAR-100 in 20 tasks.
name: online-cifar100
data: {name: cifar100, augment: crop_flip, pad: 4, validation: 0.05}
scenario: {tasks: 20, class_order: shuffled}
model: resnet18_slim
method: er
memory: {total: 2000, selection: balanced}
training: {online: true, updates_per_batch: 3, batch_size: 10, lr: 0.06, momentum: 0, weight_decay: 0}
evaluation: {classifiers: [head, nmc]}
seeds: [0, 1]
