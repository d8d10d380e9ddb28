# The ten methods for a pretrained ViT-B/16 on ImageNet-R, in 10 tasks of 20 classes.
name: pretrained-imagenet-r
data: {name: imagenet_r, size: 224, resize: 256, interpolation: bicubic, mean: [0], std: [1],
       augment: resized_crop, pad: 0}
scenario: {tasks: 10, class_order: icarl}
model: {backbone: timm/vit_base_patch16_224.augreg_in21k_ft_in1k, pretrained: true}
keep_weights: last
sweep: {method: [simplecil, aper, ranpac, l2p, dualprompt, coda_prompt, slca, inflora, ease, sd_lora]}
