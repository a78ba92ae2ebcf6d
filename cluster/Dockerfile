# Build it from the repository's root: docker build -f cluster/Dockerfile -t raytrain .
FROM python:3.11-slim-bookworm

# g++ is for torch.compile, and wget for KubeRay's health probes.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/raytrain
RUN pip install --no-cache-dir --constraint /opt/raytrain/constraints.txt /opt/raytrain \
    && useradd --create-home --uid 1000 raytrain \
    && install -d -o raytrain /var/lib/raytrain

USER 1000
ENV RAYTRAIN_HOME=/var/lib/raytrain/home
VOLUME /var/lib/raytrain
WORKDIR /home/raytrain
CMD ["raytrain", "up", "--foreground"]
