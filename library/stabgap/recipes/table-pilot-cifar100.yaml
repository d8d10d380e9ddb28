# PILOT's CIFAR-100 results on a pretrained ViT-B/16: ten tasks of ten classes. It needs a GPU.
# Each variant states PILOT's settings, since some methods' defaults are those of their papers.
name: table-pilot-cifar100
data: {name: cifar100, size: 224, resize: 256, interpolation: bicubic, mean: [0], std: [1],
       augment: resized_crop, pad: 0}
scenario: {tasks: 10, class_order: icarl}
model: {backbone: timm/vit_base_patch16_224.augreg_in21k_ft_in1k, pretrained: true}
evaluation: {classifiers: [head], every_epochs: 20, first_steps: 0}
keep_weights: none
seeds: [0]
variants:
  finetune:
    method: finetune
    model.head_init: lecun
    memory: {total: 0}
    training: {epochs: 20, batch_size: 128, lr: 0.001, schedule: constant, weight_decay: 0.0002,
               first_task_weight_decay: 0.0005, softmax: new, freeze_old_rows: false}
  der:
    method: {name: der, debias: none}
    model: {head_init: lecun, head_bias: true}
    memory: {total: 2000, selection: herding}
    training: {epochs: 10, batch_size: 32, lr: 0.001, schedule: constant, weight_decay: 0.0002,
               first_task_weight_decay: 0.0005}
  simplecil: {method: simplecil}
  aper:
    method: {name: aper, adapter_width: 64}
    training: {epochs: 20, batch_size: 48, lr: 0.01, schedule: cosine, weight_decay: 0.0005}
  l2p:
    method: {name: l2p, pool: 10, length: 5, chosen: 5, pull: 0.1, init: wide}
    model.head_init: random
    training: {epochs: 5, batch_size: 16, lr: 0.001875, clip_norm: null}
  dualprompt:
    method: {name: dualprompt, length: 5, pull: 0.1, init: wide}
    model.head_init: random
    training: {epochs: 5, batch_size: 24, lr: 0.001, clip_norm: null}
  coda_prompt:
    method: {name: coda_prompt, components: 10, length: 4}
    data: {resize: 224, interpolation: bilinear}
    scenario.class_order: natural
    model.head_init: random
    training: {epochs: 20, batch_size: 128, lr: 0.001}
