# The ten methods for a pretrained transformer, with ViT-Tiny on a slice of CIFAR-100, for a CPU.
name: pretrained-slice
data: {name: cifar100, train_per_class: 16, test_per_class: 10, size: 128, interpolation: bilinear}
scenario: {classes: 15, tasks: 3}
model: {backbone: timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k, pretrained: true}
training: {epochs: 4, batch_size: 8}
evaluation: {classifiers: [head, nmc], every_epochs: 4, first_steps: 0}
keep_weights: last
variants:
  simplecil: {method: simplecil}
  aper: {method: aper}
  ranpac: {method: {name: ranpac, projection: 2000}}
  l2p: {method: l2p}
  dualprompt: {method: dualprompt}
  coda_prompt: {method: coda_prompt}
  slca: {method: slca}
  inflora: {method: inflora}
  ease: {method: ease}
  sd_lora: {method: sd_lora}
