# MiniLM fine-tuned with replay on CLINC150 in 10 tasks, with each fall explained.
name: text-clinc150
data: clinc150
scenario: {tasks: 10}
model: hf/sentence-transformers/all-MiniLM-L6-v2
memory: {per_class: 5}
training: {epochs: 3, lr: 0.005, backbone_lr_factor: 0.02}
evaluation: {explain: true}
seeds: [0, 1, 2]
