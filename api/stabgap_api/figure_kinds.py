"""The figures' names, apart from their code so that the command line starts quickly."""

from typing import Literal

FigureKind = Literal[
    "why",
    "accuracy",
    "average",
    "seen",
    "matrix",
    "gap",
    "layers",
    "ltb",
    "loss",
    "scalars",
    "steps",
    "boundary",
    "confusion",
    "sweep",
    "probe",
    "probe-tasks",
    "cka",
    "tsne",
]
