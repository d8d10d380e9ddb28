# For each method that was compared with outside code, what was compared. The figures of the
# standard tables are in the files beside this one.
agem: "On stored gradients, its projection equals Mammoth's (aimagelab/mammoth at e75a491)."
ease: "On a tiny ViT with dropout off, three tasks give the adapters, class means and scores of the authors' code (sun-hailong/CVPR24-Ease at 6d67508) to within 2e-6."
gem: "On stored gradients, its projection equals that of Mattdl/ContinualEvaluation at 7ffa368, which uses quadprog."
derpp: "On Fashion-MNIST with the settings of Seq-MNIST, one seed gives 80.5, where five of its authors' code (aimagelab/mammoth at the tag neurips2020) give 80.2."
sd_lora: "On a tiny ViT, three tasks give the factors, magnitudes and logits of the authors' code (WuYichen-97/SD-Lora-CL at 8bacded) to within 3e-6."
