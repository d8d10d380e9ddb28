# RanPAC's three figures for an unadapted ViT-B/16 on CIFAR-100: class means, ridge, and RanPAC.
name: pretrained-unadapted
data: {name: cifar100, size: 224, interpolation: bicubic, mean: [0], std: [1]}
scenario: {tasks: 10, class_order: icarl}
model: {backbone: timm/vit_base_patch16_224.augreg_in21k, pretrained: true}
evaluation: {classifiers: [head]}
variants:
  simplecil: {method: simplecil}
  ridge: {method: {name: ranpac, adapter_width: null, projection: null}}
  ranpac: {method: {name: ranpac, adapter_width: null}}
