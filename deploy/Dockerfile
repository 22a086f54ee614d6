# One file makes every image. EXTRAS is `cpu,s3` or `gpu,s3` for inference, and `cpu,s3,caption` for
# the trainer. CUDA comes as Python packages, so the base image is the same.
ARG RECURRA_BASE_IMAGE=python:3.11-slim-bookworm

FROM ${RECURRA_BASE_IMAGE} AS build
ARG EXTRAS=cpu,s3
# Such as `--no-index --find-links deploy/wheelhouse`, to build with no network.
ARG PIP_OPTIONS=
WORKDIR /source
COPY . .
# What is deleted is never imported: ONNX Runtime's C library, its tools for transformers, and tests.
RUN python3 -m venv /opt/recurra \
 && /opt/recurra/bin/pip install -q --no-cache-dir ${PIP_OPTIONS} -c constraints.txt ".[${EXTRAS}]" \
 && /opt/recurra/bin/pip uninstall -qy pip \
 && (cd /opt/recurra/lib/python3*/site-packages \
     && rm -rf onnxruntime/capi/libonnxruntime.so* onnxruntime/transformers numpy/tests numpy/*/tests) \
 && mv models /opt/recurra/starters \
 && chmod -R a+rX /opt/recurra/starters

FROM ${RECURRA_BASE_IMAGE}
COPY --from=build /opt/recurra /opt/recurra
# A new volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --no-create-home --home-dir /tmp recurra \
 && install -d -o recurra -g recurra /models /state /data
USER 10001:10001
WORKDIR /tmp
ENV PATH=/opt/recurra/bin:$PATH RECURRA_MODELS=/models
HEALTHCHECK --interval=5s --timeout=5s --start-period=60s CMD ["recurra", "health"]
ENTRYPOINT ["recurra"]
CMD ["serve", "--listen", "0.0.0.0:50051"]
