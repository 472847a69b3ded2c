# Targets: cpu (the default) and gpu. CUDA comes from pip and the driver from the host, so both
# start from the same small base.
FROM python:3.11-slim AS base

FROM base AS build-cpu
ENV PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/root/.cache/pip \
    python -m venv /opt/convforge && /opt/convforge/bin/pip install ".[server,postgres,s3]"

FROM build-cpu AS build-gpu
# 12 for NVIDIA drivers before 580.
ARG CUDA=13
RUN --mount=type=cache,target=/root/.cache/pip /opt/convforge/bin/pip install ".[cuda${CUDA}]"

FROM base AS runtime
RUN useradd --uid 10001 --user-group --create-home --home-dir /data convforge
ENV PATH=/opt/convforge/bin:$PATH
ENV CONVFORGE_DATA_DIR=/data
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=10s --start-period=60s CMD ["python", "-c", \
    "import httpx; httpx.get('http://127.0.0.1:8000/health', trust_env=False).raise_for_status()"]
ENTRYPOINT ["convforge-server"]
CMD ["run", "--host", "0.0.0.0"]

FROM runtime AS gpu
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-gpu /opt/convforge /opt/convforge

FROM runtime AS cpu
COPY --from=build-cpu /opt/convforge /opt/convforge
