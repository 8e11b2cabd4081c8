# Some dependencies have no wheel for ARM, so the first stage has a compiler.
FROM python:3.14 AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY conformal conformal
COPY models models
COPY streams streams
RUN python -m venv /opt/driftband \
    && /opt/driftband/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.14-slim
COPY --from=build /opt/driftband /opt/driftband
ENV PATH=/opt/driftband/bin:$PATH PYTHONUNBUFFERED=1
RUN useradd --create-home driftband
USER driftband
WORKDIR /home/driftband
# Compiles the kernels, so that a new worker starts in seconds.
RUN driftband demo --seconds 1
ENTRYPOINT ["driftband"]
CMD ["serve"]
