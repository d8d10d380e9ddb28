# One image for the API, the Ray head and the workers, since Ray needs the same versions on all.
FROM python:3.11-slim-bookworm

# KubeRay's probes call wget; compiled GPU steps need a C compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[s3]"

# Without the bootstrap file a Ray head asks the cloud metadata service who it is.
RUN useradd --create-home --uid 1000 stabgap \
    && echo '{}' > /home/stabgap/ray_bootstrap_config.yaml \
    && install --directory --owner stabgap /srv/artifacts /srv/cache /srv/data
ENV RAY_USAGE_STATS_ENABLED=0 PYTHONUNBUFFERED=1

USER 1000
WORKDIR /home/stabgap
EXPOSE 8000
CMD ["stabgap", "serve", "--host", "0.0.0.0"]
