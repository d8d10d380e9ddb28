title: "Task-incremental Split MNIST, from Hsu et al."
source: >-
  Hsu et al. 2018, Table 2, as shown in GT-RIPL/Continual-Learning-Benchmark at d78b997; settings
  from its scripts
needs: cpu
cells:
  adam: {method: finetune, measure: acc, mean: 93.46, std: 2.01, ours: 95.08, ours_std: null, seeds: 1}
  sgd: {method: finetune, measure: acc, mean: 97.98, std: 0.09, ours: 98.04, ours_std: null, seeds: 1}
  ewc: {method: ewc, measure: acc, mean: 98.04, std: 1.1, ours: 99.37, ours_std: null, seeds: 1}
  si: {method: si, measure: acc, mean: 98.56, std: 0.49, ours: 99.15, ours_std: null, seeds: 1}
  mas: {method: mas, measure: acc, mean: 99.22, std: 0.21, ours: 99.47, ours_std: null, seeds: 1}
  rehearsal-1100: {method: finetune, measure: acc, mean: 99.4, std: 0.08, ours: 99.47, ours_std: null, seeds: 1}
  rehearsal-4400: {method: finetune, measure: acc, mean: 99.57, std: 0.07, ours: 99.60, ours_std: null, seeds: 1}
  gem-1100: {method: gem, measure: acc, mean: 98.42, std: 0.1}
  offline: {method: retrain, measure: acc, mean: 99.52, std: 0.16, ours: 99.65, ours_std: null, seeds: 1}
