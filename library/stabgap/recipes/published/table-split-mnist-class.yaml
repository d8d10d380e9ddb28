title: "Class-incremental Split MNIST, from Hsu et al."
source: >-
  Hsu et al. 2018, Table 2, as shown in GT-RIPL/Continual-Learning-Benchmark at d78b997; settings
  from its scripts
needs: cpu
cells:
  adam: {method: finetune, measure: acc, mean: 19.71, std: 0.08}
  sgd: {method: finetune, measure: acc, mean: 19.46, std: 0.04}
  ewc: {method: ewc, measure: acc, mean: 19.77, std: 0.04}
  si: {method: si, measure: acc, mean: 19.67, std: 0.09}
  mas: {method: mas, measure: acc, mean: 19.52, std: 0.29}
  rehearsal-1100: {method: finetune, measure: acc, mean: 90.78, std: 0.85}
  rehearsal-4400: {method: finetune, measure: acc, mean: 95.59, std: 0.49}
  gem-1100: {method: gem, measure: acc, mean: 92.2, std: 0.12}
  offline: {method: retrain, measure: acc, mean: 97.53, std: 0.3}
