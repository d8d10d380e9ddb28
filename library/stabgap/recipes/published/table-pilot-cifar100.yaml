title: PILOT's CIFAR-100 in ten tasks, on a pretrained ViT-B/16
source: >-
  Sun et al. (2025), LAMDA-CL/LAMDA-PILOT at 5240714. The figures are of one seed, and were read off
  resources/cifarb0inc10.jpg, so each may be 0.5 points out. The settings are those of exps/.
needs: gpu
cells:
  finetune: {method: finetune, measure: acc, mean: 68.4, std: null}
  der: {method: der, measure: acc, mean: 79.6, std: null}
  simplecil: {method: simplecil, measure: acc, mean: 76.2, std: null}
  aper: {method: aper, measure: acc, mean: 85.7, std: null}
  l2p:
    method: l2p
    measure: acc
    mean: 84.3
    std: null
    note: >-
      In PILOT a test batch votes for its prompts, which gives its task away. Here each image
      chooses alone, so expect less.
  dualprompt:
    method: dualprompt
    measure: acc
    mean: 82.3
    std: null
    note: >-
      In PILOT a test batch votes for its prefixes, which gives its task away. Here each image
      chooses alone, so expect less.
  coda_prompt: {method: coda_prompt, measure: acc, mean: 86.8, std: null}
