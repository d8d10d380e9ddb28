# The stability gap on handwritten digits, in seconds and offline.
name: demo
data: digits
scenario: {tasks: 5}
memory: {per_class: 10}
# Gentle and long enough that the head recovers within each task.
training: {epochs: 12, batch_size: 32, lr: 0.02}
evaluation: {explain: true}
