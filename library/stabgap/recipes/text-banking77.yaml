# MiniLM fine-tuned with replay on Banking77 in 7 tasks, with each fall explained.
name: text-banking77
data: banking77
scenario: {tasks: 7}
model: hf/sentence-transformers/all-MiniLM-L6-v2
memory: {per_class: 5}
training: {epochs: 3, lr: 0.005, backbone_lr_factor: 0.02}
evaluation: {explain: true}
seeds: [0, 1, 2]
