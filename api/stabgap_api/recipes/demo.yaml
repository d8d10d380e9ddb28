# The stability gap on handwritten digits, in seconds and offline.
name: demo
data: digits
scenario: {tasks: 5}
memory: {per_class: 10}
training: {epochs: 8, batch_size: 64}
evaluation: {first_steps: 10}
