# SimpleCIL on CIFAR-100 in APER's protocol: ViT-B/16 from ImageNet-21k, 20 tasks; no training.
name: pretrained-simplecil
data: {name: cifar100, size: 224, resize: 256, interpolation: bicubic, mean: [0], std: [1]}
scenario: {tasks: 20, class_order: icarl}
model: {backbone: timm/vit_base_patch16_224.augreg_in21k, pretrained: true}
method: simplecil
evaluation: {classifiers: [head]}
