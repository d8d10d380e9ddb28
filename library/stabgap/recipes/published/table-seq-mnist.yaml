title: "Seq-MNIST, from the DER paper"
source: >-
  Buzzega et al. 2020 (arXiv 2004.07211), Table 4; settings from aimagelab/mammoth at the tag
  neurips2020
needs: cpu
cells:
  sgd: {method: finetune, measure: acc, mean: 19.6, std: 0.04, ours: 19.75, ours_std: null, seeds: 1}
  ewc: {method: ewc, measure: acc, mean: 20.46, std: 1.01, ours: 19.65, ours_std: null, seeds: 1}
  si: {method: si, measure: acc, mean: 19.27, std: 0.3, ours: 19.81, ours_std: null, seeds: 1}
  lwf: {method: lwf, measure: acc, mean: 19.62, std: 0.01, ours: 20.29, ours_std: null, seeds: 1}
  er-200: {method: er, measure: acc, mean: 80.43, std: 1.89, ours: 79.11, ours_std: null, seeds: 1}
  er-500: {method: er, measure: acc, mean: 86.12, std: 1.89, ours: 85.73, ours_std: null, seeds: 1}
  gem-200: {method: gem, measure: acc, mean: 80.11, std: 1.54, ours: 77.39, ours_std: null, seeds: 1}
  gem-500: {method: gem, measure: acc, mean: 85.99, std: 1.35, ours: 84.97, ours_std: null, seeds: 1}
  agem-200: {method: agem, measure: acc, mean: 45.72, std: 4.26, ours: 50.18, ours_std: null, seeds: 1}
  agem-500: {method: agem, measure: acc, mean: 46.66, std: 5.85, ours: 50.44, ours_std: null, seeds: 1}
  icarl-200: {method: icarl, measure: acc, mean: 70.51, std: 0.53, ours: 71.16, ours_std: null, seeds: 1}
  icarl-500: {method: icarl, measure: acc, mean: 70.1, std: 1.08, ours: 73.42, ours_std: null, seeds: 1,
    note: "The published code casts exemplars with pixels from 0 to 1 to integers, so it replays
    almost black images, and gains nothing from more of them. Ours replays the real ones. Mending
    the cast raised that code from 69.9 to 71.8, on one seed with 200 exemplars."}
  derpp-200: {method: derpp, measure: acc, mean: 85.61, std: 1.4, ours: 84.85, ours_std: null, seeds: 1}
  derpp-500: {method: derpp, measure: acc, mean: 91.0, std: 1.49, ours: 91.16, ours_std: null, seeds: 1}
