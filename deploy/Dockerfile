# The scheduler service, without torch. From the repository's root:
#   docker build -f deploy/Dockerfile -t dyncp:0.2.0 .
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY dyncp dyncp
COPY scheduler_service scheduler_service
COPY trainer trainer
RUN python -m venv /opt/dyncp && /opt/dyncp/bin/pip install --no-cache-dir .

FROM python:3.12-slim
COPY --from=build /opt/dyncp /opt/dyncp
RUN install -d -o 10001 -g 10001 /cache
# Keep /cache on a volume, and a restart neither indexes nor compiles again.
ENV PATH=/opt/dyncp/bin:$PATH \
    DYNCP_CACHE_DIR=/cache/dyncp \
    NUMBA_CACHE_DIR=/cache/numba
USER 10001:10001
EXPOSE 50051
# Add the dataset and `--listen 0.0.0.0:50051`, which needs a token or client certificates.
ENTRYPOINT ["dyncp", "serve"]
CMD ["--help"]
