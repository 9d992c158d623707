# The exporter alone: no torch and no GPU libraries. Build it in the repository's root:
#   docker build -f deploy/Dockerfile -t REPOSITORY:TAG .
ARG BASE=python:3.11-slim

FROM $BASE AS build
# Add tensorboard to follow event files.
ARG EXTRAS=otlp
COPY LICENSE README.md pyproject.toml requirements/dev.txt /tmp/source/
COPY otel_train /tmp/source/otel_train
RUN python -m venv /opt/otel-train \
 && /opt/otel-train/bin/pip install --no-cache-dir --constraint /tmp/source/dev.txt "/tmp/source[$EXTRAS]" \
 && /opt/otel-train/bin/pip uninstall --yes pip setuptools

FROM $BASE
COPY --from=build /opt/otel-train /opt/otel-train
# The base has no compiled standard library, and a read-only root could not keep one. This saves 3/4 of the start-up.
RUN /opt/otel-train/bin/otel-train --version
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
EXPOSE 9464
ENTRYPOINT ["/opt/otel-train/bin/otel-train"]
CMD ["serve", "--dir=/run/otel-train", "--host=::", "--stay-up"]
