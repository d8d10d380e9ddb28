"""One t-SNE of the same images through the first and the last extractor."""

import numpy as np
import torch
import torch.nn.functional as F

from stabgap import seeds
from stabgap.data.task_stream import TaskStream
from stabgap.nets.net import Net
from stabgap.runs.events import TsneRow
from stabgap.spec.schema import RunSpec


def tsne(spec: RunSpec, data: TaskStream, nets: dict[int, Net]) -> list[TsneRow]:
    from sklearn.manifold import TSNE  # slow to import
    from threadpoolctl import threadpool_limits

    options, rng = spec.analysis_options, seeds.generator(spec.seed, "tsne")
    tested = data.test_of(max(nets))
    classes = rng.permutation(np.unique(data.test.labels[tested]))[: options.tsne_classes]
    by_class = (tested[data.test.labels[tested] == label] for label in sorted(classes))
    images = np.concatenate(
        [rng.permutation(indices)[: options.tsne_images] for indices in by_class]
    )
    features = [net.features(data.test.in_order(images)) for net in nets.values()]
    # A grown extractor is shown by its newest branch, which has the first one's width.
    dim = features[0].shape[1]
    points = F.normalize(torch.cat([h[:, -dim:] for h in features]), dim=1).cpu().numpy()
    perplexity = min(30.0, (len(points) - 1) / 3)
    with threadpool_limits(1):  # several threads add up in no fixed order
        seed = int(rng.integers(2**31))
        plane = TSNE(perplexity=perplexity, init="random", random_state=seed).fit_transform(points)
    keys = [(task, int(image)) for task in nets for image in images]
    names, labels = data.class_names, data.test.labels
    return [
        {"task": task, "image": image, "class_name": names[labels[image]], "x": x, "y": y}
        for (task, image), (x, y) in zip(keys, plane.tolist(), strict=True)
    ]
