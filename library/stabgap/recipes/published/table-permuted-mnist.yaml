title: "Permuted MNIST, from the DER paper"
source: >-
  Buzzega et al. 2020 (arXiv 2004.07211), Table 2; settings from aimagelab/mammoth at the tag
  neurips2020
needs: cpu
cells:
  sgd: {method: finetune, measure: acc, mean: 40.7, std: 2.33, ours: 41.86, ours_std: 1.91, seeds: 5}
  ewc: {method: ewc, measure: acc, mean: 75.79, std: 2.25, ours: 59.25, ours_std: 2.57, seeds: 5,
    note: "The published strength is too weak to give the published figure. On one seed, the
    published code itself reaches 63.1 with it, and 76.0 with ten times as much, where ours
    reaches 72.0."}
  si: {method: si, measure: acc, mean: 65.86, std: 1.57, ours: 67.50, ours_std: 2.98, seeds: 5}
  er-200: {method: er, measure: acc, mean: 72.37, std: 0.87, ours: 74.29, ours_std: 1.58, seeds: 5,
    note: "One seed gives 77.0, and the other four 73.6 on the mean, which would match. That
    seed's permutations and first weights are also the best for `sgd`, `ewc` and `si`."}
  er-500: {method: er, measure: acc, mean: 80.6, std: 0.86, ours: 80.91, ours_std: 1.03, seeds: 5}
  er-5120: {method: er, measure: acc, mean: 89.9, std: 0.13, ours: 89.93, ours_std: 0.24, seeds: 5}
  gem-200: {method: gem, measure: acc, mean: 66.93, std: 1.25, ours: 67.41, ours_std: 1.36, seeds: 5}
  gem-500: {method: gem, measure: acc, mean: 76.88, std: 0.52, ours: 75.99, ours_std: 1.85, seeds: 5}
  gem-5120: {method: gem, measure: acc, mean: 87.42, std: 0.95, ours: 87.88, ours_std: 1.05, seeds: 5}
  agem-200: {method: agem, measure: acc, mean: 66.42, std: 4.0, ours: 65.68, ours_std: 1.05, seeds: 5}
  agem-500: {method: agem, measure: acc, mean: 67.56, std: 1.28, ours: 68.90, ours_std: 2.41, seeds: 5}
  agem-5120: {method: agem, measure: acc, mean: 73.32, std: 1.12, ours: 72.47, ours_std: 1.10, seeds: 5}
  derpp-200: {method: derpp, measure: acc, mean: 83.58, std: 0.59, ours: 83.82, ours_std: 0.79, seeds: 5}
  derpp-500: {method: derpp, measure: acc, mean: 88.21, std: 0.39, ours: 88.15, ours_std: 0.44, seeds: 5}
  derpp-5120: {method: derpp, measure: acc, mean: 92.26, std: 0.17, ours: 92.27, ours_std: 0.19, seeds: 5}
