title: "CIFAR-100 in ten tasks on ResNet-32, from PyCIL"
source: >-
  LAMDA-CL/PyCIL at f3509b8, read from the plot in resources/cifar100.png to about 0.5 points;
  settings from its models/ and exps/
needs: gpu
cells:
  icarl: {method: icarl, measure: acc, mean: 49.5, std: null}
  wa: {method: wa, measure: acc, mean: 52.3, std: null}
  der: {method: der, measure: acc, mean: 58.6, std: null}
  bic: {method: bic, measure: acc, mean: 50.8, std: null,
    note: "PyCIL's correction applies the softmax twice, and lets BatchNorm's statistics move.
    Ours does neither, and its rate follows a cosine."}
  podnet: {method: podnet, measure: acc, mean: 36.8, std: null,
    note: "PyCIL's balanced fine-tune trains the backbone and the new proxies, on a cosine
    schedule. Ours trains all proxies and no backbone, as PODNet's own code does."}
