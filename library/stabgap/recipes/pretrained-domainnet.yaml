# The ten methods for a pretrained ViT-B/16 on DomainNet, in 5 tasks of 69 classes.
name: pretrained-domainnet
data: {name: domainnet, size: 224, resize: 256, interpolation: bicubic, mean: [0], std: [1],
       augment: resized_crop, pad: 0}
scenario: {tasks: 5, class_order: icarl}
model: {backbone: timm/vit_base_patch16_224.augreg_in21k_ft_in1k, pretrained: true}
keep_weights: last
variants:
  simplecil: {method: simplecil}
  aper: {method: aper}
  ranpac: {method: ranpac}
  l2p: {method: l2p}
  dualprompt: {method: dualprompt}
  coda_prompt: {method: {name: coda_prompt, components: 20}}
  slca: {method: slca}
  inflora: {method: inflora}
  ease: {method: ease}
  sd_lora: {method: sd_lora}
