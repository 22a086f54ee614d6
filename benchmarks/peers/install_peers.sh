#!/usr/bin/env bash
# Installs the peers, each apart from Recurra, into the folder given. Linux on x86-64 only.
# Needs micromamba, and a Python 3.11 built with a shared library.
set -euo pipefail
mkdir -p "$1" && cd "$1"

# NVIDIA's wheel holds a real tritonserver and its Python backend.
"${PYTHON311:-python3.11}" -m venv triton
triton/bin/pip install -q nvidia-pytriton==0.7.0 onnx==1.24.0 onnxruntime==1.32.0

# perf_analyzer needs glibc 2.38, so it runs through conda-forge's loader.
triton/bin/pip install -q --upgrade --no-deps --only-binary :all: \
  --platform manylinux_2_38_x86_64 --target perf_analyzer perf-analyzer==2.60.0
[ -d glibc ] || micromamba create -q -y -p "$PWD/glibc" -c conda-forge sysroot_linux-64=2.39 libstdcxx

[ -d spacy ] || micromamba create -q -y -p "$PWD/spacy" -c conda-forge \
  python=3.11 spacy spacy-model-en_core_web_sm click pip
spacy/bin/python -m pip install -q fastapi "uvicorn[standard]"

"${PYTHON311:-python3.11}" -m venv joey
joey/bin/pip install -q torch==2.13.0 joeynmt==2.3.0 importlib_metadata
touch installed
