title: "Permuted MNIST, from the DER paper"
source: >-
  Buzzega et al. 2020 (arXiv 2004.07211), Table 2; settings from aimagelab/mammoth at the tag
  neurips2020
needs: cpu
cells:
  sgd: {method: finetune, measure: acc, mean: 40.7, std: 2.33, ours: 39.43, ours_std: null, seeds: 1}
  ewc: {method: ewc, measure: acc, mean: 75.79, std: 2.25, ours: 55.97, ours_std: null, seeds: 1,
    note: "The cause has not been found. By reading, our Fisher, penalty and settings equal those
    of the published code, which has not been run beside ours."}
  si: {method: si, measure: acc, mean: 65.86, std: 1.57, ours: 66.02, ours_std: null, seeds: 1}
  er-200: {method: er, measure: acc, mean: 72.37, std: 0.87, ours: 73.41, ours_std: null, seeds: 1}
  er-500: {method: er, measure: acc, mean: 80.6, std: 0.86, ours: 80.87, ours_std: null, seeds: 1}
  er-5120: {method: er, measure: acc, mean: 89.9, std: 0.13, ours: 89.73, ours_std: null, seeds: 1}
  gem-200: {method: gem, measure: acc, mean: 66.93, std: 1.25}
  gem-500: {method: gem, measure: acc, mean: 76.88, std: 0.52}
  gem-5120: {method: gem, measure: acc, mean: 87.42, std: 0.95}
  agem-200: {method: agem, measure: acc, mean: 66.42, std: 4.0, ours: 66.11, ours_std: null, seeds: 1}
  agem-500: {method: agem, measure: acc, mean: 67.56, std: 1.28, ours: 67.53, ours_std: null, seeds: 1}
  agem-5120: {method: agem, measure: acc, mean: 73.32, std: 1.12, ours: 72.52, ours_std: null, seeds: 1}
  derpp-200: {method: derpp, measure: acc, mean: 83.58, std: 0.59, ours: 82.86, ours_std: null, seeds: 1}
  derpp-500: {method: derpp, measure: acc, mean: 88.21, std: 0.39, ours: 88.23, ours_std: null, seeds: 1}
  derpp-5120: {method: derpp, measure: acc, mean: 92.26, std: 0.17, ours: 92.41, ours_std: null, seeds: 1}
