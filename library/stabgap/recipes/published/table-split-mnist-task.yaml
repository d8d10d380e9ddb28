title: "Task-incremental Split MNIST, from Hsu et al."
source: >-
  Hsu et al. 2018, Table 2, as shown in GT-RIPL/Continual-Learning-Benchmark at d78b997; settings
  from its scripts
needs: cpu
cells:
  adam: {method: finetune, measure: acc, mean: 93.46, std: 2.01, ours: 94.43, ours_std: 2.47, seeds: 5}
  sgd: {method: finetune, measure: acc, mean: 97.98, std: 0.09, ours: 97.87, ours_std: 0.34, seeds: 5}
  ewc: {method: ewc, measure: acc, mean: 98.04, std: 1.1, ours: 98.89, ours_std: 0.41, seeds: 5}
  si: {method: si, measure: acc, mean: 98.56, std: 0.49, ours: 99.15, ours_std: 0.06, seeds: 5}
  mas: {method: mas, measure: acc, mean: 99.22, std: 0.21, ours: 99.38, ours_std: 0.13, seeds: 5}
  rehearsal-1100: {method: finetune, measure: acc, mean: 99.4, std: 0.08, ours: 99.38, ours_std: 0.06, seeds: 5}
  rehearsal-4400: {method: finetune, measure: acc, mean: 99.57, std: 0.07, ours: 99.59, ours_std: 0.10, seeds: 5}
  gem-1100: {method: gem, measure: acc, mean: 98.42, std: 0.1, ours: 98.42, ours_std: 0.11, seeds: 5}
  offline: {method: retrain, measure: acc, mean: 99.52, std: 0.16, ours: 99.58, ours_std: 0.08, seeds: 5}
