# Stability-gap paper, Table 5: other backbones on CIFAR-100.
name: gap-backbones
data: {name: cifar100, augment: resized_crop, pad: 4}
scenario: {tasks: 10}
model: {backbone: resnet18, head_init: zeros}
memory: {total: 2000, rounding: ceil}
training: {epochs: 100, batch_size: 128, lr: 0.1, schedule: linear, momentum: 0, weight_decay: 0}
seeds: [0, 1, 2]
sweep: {model.backbone: [resnet50, vgg11, mobilenet_v2, efficientnet_b4]}
