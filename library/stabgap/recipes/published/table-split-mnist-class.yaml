title: "Class-incremental Split MNIST, from Hsu et al."
source: >-
  Hsu et al. 2018, Table 2, as shown in GT-RIPL/Continual-Learning-Benchmark at d78b997; settings
  from its scripts
needs: cpu
cells:
  adam: {method: finetune, measure: acc, mean: 19.71, std: 0.08, ours: 19.83, ours_std: null, seeds: 1}
  sgd: {method: finetune, measure: acc, mean: 19.46, std: 0.04, ours: 19.48, ours_std: null, seeds: 1}
  ewc: {method: ewc, measure: acc, mean: 19.77, std: 0.04, ours: 19.82, ours_std: null, seeds: 1}
  si: {method: si, measure: acc, mean: 19.67, std: 0.09, ours: 19.75, ours_std: null, seeds: 1}
  mas: {method: mas, measure: acc, mean: 19.52, std: 0.29, ours: 19.72, ours_std: null, seeds: 1}
  rehearsal-1100: {method: finetune, measure: acc, mean: 90.78, std: 0.85, ours: 92.04, ours_std: null, seeds: 1}
  rehearsal-4400: {method: finetune, measure: acc, mean: 95.59, std: 0.49, ours: 95.92, ours_std: null, seeds: 1}
  gem-1100: {method: gem, measure: acc, mean: 92.2, std: 0.12, ours: 91.78, ours_std: null, seeds: 1}
  offline: {method: retrain, measure: acc, mean: 97.53, std: 0.3, ours: 97.51, ours_std: null, seeds: 1}
