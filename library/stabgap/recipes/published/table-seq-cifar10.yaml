title: "Seq-CIFAR-10, from the DER paper"
source: >-
  Buzzega et al. 2020 (arXiv 2004.07211), Table 2; settings from aimagelab/mammoth at the tag
  neurips2020
needs: gpu
cells:
  sgd: {method: finetune, measure: acc, mean: 19.62, std: 0.05}
  ewc: {method: ewc, measure: acc, mean: 19.49, std: 0.12}
  si: {method: si, measure: acc, mean: 19.48, std: 0.17}
  lwf: {method: lwf, measure: acc, mean: 19.61, std: 0.05}
  er-200: {method: er, measure: acc, mean: 44.79, std: 1.86}
  er-500: {method: er, measure: acc, mean: 57.74, std: 0.27}
  er-5120: {method: er, measure: acc, mean: 82.47, std: 0.52}
  gem-200: {method: gem, measure: acc, mean: 25.54, std: 0.76}
  gem-500: {method: gem, measure: acc, mean: 26.2, std: 1.26}
  gem-5120: {method: gem, measure: acc, mean: 25.26, std: 3.46}
  agem-200: {method: agem, measure: acc, mean: 20.04, std: 0.34}
  agem-500: {method: agem, measure: acc, mean: 22.67, std: 0.57}
  agem-5120: {method: agem, measure: acc, mean: 21.99, std: 2.29}
  icarl-200: {method: icarl, measure: acc, mean: 49.02, std: 3.2}
  icarl-500: {method: icarl, measure: acc, mean: 47.55, std: 3.95}
  icarl-5120: {method: icarl, measure: acc, mean: 55.07, std: 1.55}
  derpp-200: {method: derpp, measure: acc, mean: 64.88, std: 1.17}
  derpp-500: {method: derpp, measure: acc, mean: 72.7, std: 1.36}
  derpp-5120: {method: derpp, measure: acc, mean: 85.24, std: 0.49}
