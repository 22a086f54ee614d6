# `make up-gpu` lays this over compose.yaml. It needs NVIDIA's container toolkit.
x-gpus: &gpus
  resources:
    reservations:
      devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  starters:
    image: recurra-inference-gpu
    build:
      args: {EXTRAS: "gpu,s3"}

  inference:
    image: recurra-inference-gpu
    command: >-
      serve --device cuda --listen 0.0.0.0:50051 --http 0.0.0.0:8000 --metrics 0.0.0.0:9464
      ${RECURRA_SERVE_OPTIONS:-}
    deploy: *gpus

  trainer:
    image: recurra-trainer-gpu
    build:
      # PyTorch's default build has CUDA. An export is verified on the CPU.
      args: {PIP_OPTIONS: "${RECURRA_PIP_OPTIONS:-}"}
    command:
      [trainer, --device, cuda, --listen, "0.0.0.0:50051", --metrics, "0.0.0.0:9464", --state, /state, --data, /data]
    deploy: *gpus
