title: "Seq-MNIST, from the DER paper"
source: >-
  Buzzega et al. 2020 (arXiv 2004.07211), Table 4; settings from aimagelab/mammoth at the tag
  neurips2020
needs: cpu
cells:
  sgd: {method: finetune, measure: acc, mean: 19.6, std: 0.04, ours: 19.61, ours_std: 0.22, seeds: 5}
  ewc: {method: ewc, measure: acc, mean: 20.46, std: 1.01, ours: 19.85, ours_std: 0.24, seeds: 5}
  si: {method: si, measure: acc, mean: 19.27, std: 0.3, ours: 21.26, ours_std: 1.51, seeds: 5,
    note: "The seeds spread far more than was published, and our departures move the mean within
    that spread. Five seeds of the published code give 19.7 ± 0.9. With the rows of later classes
    left free, as ours are, they give 20.2 ± 0.7, and with our way to credit a weight too, 19.2 ±
    2.8."}
  lwf: {method: lwf, measure: acc, mean: 19.62, std: 0.01, ours: 20.87, ours_std: 0.66, seeds: 5}
  er-200: {method: er, measure: acc, mean: 80.43, std: 1.89, ours: 79.20, ours_std: 1.46, seeds: 5}
  er-500: {method: er, measure: acc, mean: 86.12, std: 1.89, ours: 87.55, ours_std: 1.09, seeds: 5}
  gem-200: {method: gem, measure: acc, mean: 80.11, std: 1.54, ours: 79.17, ours_std: 1.67, seeds: 5}
  gem-500: {method: gem, measure: acc, mean: 85.99, std: 1.35, ours: 86.22, ours_std: 1.08, seeds: 5}
  agem-200: {method: agem, measure: acc, mean: 45.72, std: 4.26, ours: 48.70, ours_std: 2.94, seeds: 5}
  agem-500: {method: agem, measure: acc, mean: 46.66, std: 5.85, ours: 49.78, ours_std: 2.70, seeds: 5}
  icarl-200: {method: icarl, measure: acc, mean: 70.51, std: 0.53, ours: 70.55, ours_std: 0.96, seeds: 5}
  icarl-500: {method: icarl, measure: acc, mean: 70.1, std: 1.08, ours: 74.30, ours_std: 0.63, seeds: 5,
    note: "The published code casts exemplars with pixels from 0 to 1 to integers, so it replays
    almost black images, and gains nothing from more of them. Ours replays the real ones. Mending
    the cast raised that code from 69.9 to 71.8, on one seed with 200 exemplars."}
  derpp-200: {method: derpp, measure: acc, mean: 85.61, std: 1.4, ours: 86.01, ours_std: 0.94, seeds: 5}
  derpp-500: {method: derpp, measure: acc, mean: 91.0, std: 1.49, ours: 91.29, ours_std: 0.51, seeds: 5}
