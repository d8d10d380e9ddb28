title: "Class-incremental Split MNIST, from Hsu et al."
source: >-
  Hsu et al. 2018, Table 2, as shown in GT-RIPL/Continual-Learning-Benchmark at d78b997; settings
  from its scripts
needs: cpu
cells:
  adam: {method: finetune, measure: acc, mean: 19.71, std: 0.08, ours: 19.78, ours_std: 0.07, seeds: 5}
  sgd: {method: finetune, measure: acc, mean: 19.46, std: 0.04, ours: 19.48, ours_std: 0.02, seeds: 5}
  ewc: {method: ewc, measure: acc, mean: 19.77, std: 0.04, ours: 19.80, ours_std: 0.06, seeds: 5}
  si: {method: si, measure: acc, mean: 19.67, std: 0.09, ours: 19.66, ours_std: 0.07, seeds: 5}
  mas: {method: mas, measure: acc, mean: 19.52, std: 0.29, ours: 19.71, ours_std: 0.02, seeds: 5}
  rehearsal-1100: {method: finetune, measure: acc, mean: 90.78, std: 0.85, ours: 91.09, ours_std: 0.70, seeds: 5}
  rehearsal-4400: {method: finetune, measure: acc, mean: 95.59, std: 0.49, ours: 95.66, ours_std: 0.43, seeds: 5}
  gem-1100: {method: gem, measure: acc, mean: 92.2, std: 0.12, ours: 91.73, ours_std: 0.22, seeds: 5}
  offline: {method: retrain, measure: acc, mean: 97.53, std: 0.3, ours: 97.48, ours_std: 0.17, seeds: 5}
