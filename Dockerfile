# One image for the API, the Ray head and the workers, since Ray needs the same versions on all.
ARG BASE=docker.io/library/python:3.11-slim-bookworm

# Only the list of dependencies, so that other edits of pyproject.toml do not install them again.
FROM ${BASE} AS requirements
COPY pyproject.toml /
RUN python -c "import tomllib; project = tomllib.load(open('/pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['s3'], sep='\n')" > /requirements.txt

FROM ${BASE}

# g++ is for the GPU kernels that torch builds with Triton on first use, and wget for KubeRay's
# probes. pg_dump, for `stabgap db backup`, refuses a server newer than itself.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ postgresql-client-15 wget \
    && rm -rf /var/lib/apt/lists/*

# Without the bootstrap file a Ray head asks the cloud metadata service who it is.
RUN useradd --create-home --uid 1000 stabgap \
    && echo '{}' > /home/stabgap/ray_bootstrap_config.yaml \
    && install --directory --owner stabgap /srv/artifacts /srv/cache /srv/data
ENV RAY_USAGE_STATS_ENABLED=0 PYTHONUNBUFFERED=1
WORKDIR /home/stabgap
EXPOSE 8000
CMD ["stabgap", "serve", "--host", "0.0.0.0"]

COPY --from=requirements /requirements.txt /source/
COPY constraints.txt /source/
# The index of torch's build for another version of CUDA, which pip then prefers.
ARG PIP_EXTRA_INDEX_URL
RUN pip install --no-cache-dir --constraint /source/constraints.txt -r /source/requirements.txt

COPY . /source
RUN pip install --no-cache-dir --no-deps /source

USER 1000
