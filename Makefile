PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PEERS ?= build/peers
# The folder of UD English EWT's en_ewt-ud-{train,dev,test}.conllu, gzipped or not.
EWT ?= ../shared/data/ud-english-ewt
# Tatoeba's English-Chinese pairs, as ManyThings publishes them.
TATOEBA ?= ../shared/data/tatoeba-en-zh/cmn.txt.gz
# AN4 and the Free Spoken Digit Dataset, laid out as benchmarks/data/speech.py says.
AN4 ?= ../shared/data/an4
FSDD ?= ../shared/data/fsdd
# The sets for entities, classes and language models, laid out as benchmarks/text.py says.
CORPORA ?= ../shared/data
ewt = $(or $(firstword $(wildcard $(EWT)/en_ewt-ud-$(1).conllu*)),$(error set EWT to the treebank's folder))

COMPOSE := docker compose -f deploy/compose.yaml

.PHONY: install demo test lint test-wheel client-tools test-clients up down deploy-tools test-deploy soak-proxy format proto docs
.PHONY: test-sherpa soak fuzz deploy-images up-gpu test-gpu bench-gpu test-gpu-image taggers translator recogniser left-out-speaker bench

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e '.[cpu,train,caption,plot,s3,dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: lint build/zipformer/installed
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# The makers' code for Zipformer2, from which the tests export models with random weights.
build/zipformer/installed: $(VENV)/installed
	$(BIN)/pip install -q --upgrade --no-deps --target $(@D) zipformer==0.1.3
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs the built wheel, an extra at a time, and uses it from outside the checkout. Then tries
# ONNX Runtime's GPU build, with no device.
test-wheel: install
	$(BIN)/pytest -q tests/wheel_install.py tests/gpu_wheel.py

soak: install
	$(BIN)/pytest -q -rP --show-capture=stdout tests/soak.py

fuzz: install
	$(BIN)/pytest -q -rP --show-capture=stdout tests/fuzz.py

# All that test-clients needs from the network, beside Chromium and Node.
client-tools: build/silero/installed examples/node/node_modules/installed build/grpcurl/installed \
	build/valkey/installed

build/silero/installed: $(VENV)/installed
	$(BIN)/pip install -q --upgrade --no-deps --target $(@D) silero-vad==6.3
	touch $@

examples/node/node_modules/installed: examples/node/package.json
	cd examples/node && npm install --silent --no-package-lock --no-audit --ignore-scripts
	touch $@

build/grpcurl/installed:
	rm -rf $(@D)
	micromamba create -q -y -p $(abspath $(@D)) -c conda-forge grpcurl
	touch $@

build/valkey/installed:
	rm -rf $(@D)
	micromamba create -q -y -p $(abspath $(@D)) -c conda-forge valkey-server
	touch $@

# The console in Chromium, the grpcurl, Node and Valkey examples, and Silero VAD.
test-clients: client-tools
	$(BIN)/pytest -q tests/clients/browser.py tests/clients/examples.py tests/clients/javascript.py tests/clients/silero.py \
		tests/clients/devices.py

# Imported recognisers against sherpa-onnx: 128 streams, the 22M Zipformer2, and real words.
test-sherpa: build/sherpa/zipformer2-22m/done build/sherpa/lstm-an4/done
	SHERPA_MODELS=build/sherpa $(BIN)/pytest -q -rP --show-capture=stdout tests/sherpa_full.py

build/sherpa/zipformer2-22m/done: build/zipformer/installed tests/fixtures/sherpa_writer.py
	PYTHONPATH=tests $(BIN)/python -m fixtures.sherpa_writer build/sherpa zipformer2-22m

build/sherpa/lstm-an4/done: build/speech/train.csv $(addprefix tests/fixtures/sherpa_,an4.py networks.py)
	PYTHONPATH=tests $(BIN)/python -m fixtures.sherpa_an4 $(AN4) build/speech $(@D)

up: deploy/.env
	$(COMPOSE) build
	$(COMPOSE) up --detach --wait
	@echo 'For the tokens: set -a; . deploy/.env; set +a'

up-gpu: COMPOSE += -f deploy/compose.gpu.yaml
up-gpu: up

down: deploy/.env
	$(COMPOSE) --profile metrics down

deploy/.env:
	@umask 077; for name in INFERENCE TRAINING; do \
		echo "RECURRA_$${name}_TOKEN=$$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')"; \
	done > $@

# All that the deployment's tests need from the network.
deploy-tools: build/tools/installed deploy/wheelhouse/filled

build/tools/installed:
	rm -rf build/tools
	micromamba create -q -y -p $(abspath build/tools/proxy) -c conda-forge 'nginx>=1.28' prometheus
	micromamba create -q -y -p $(abspath build/tools/servers) -c conda-forge \
		seaweedfs etcd kubernetes-server kubernetes-client
	touch $@

deploy/wheelhouse/filled: $(VENV)/installed
	rm -rf deploy/wheelhouse
	$(BIN)/pip download -q -c constraints.txt -d deploy/wheelhouse '.[cpu,s3,caption]' hatchling
	touch $@

# The tests build these too. Doing so beforehand only fills Docker's cache.
deploy-images: deploy-tools
	PYTHONPATH=tests $(BIN)/python -m fixtures.deployment

# Compose in a real Docker engine, a real S3 server, and a real Kubernetes API server.
test-deploy: deploy-tools
	$(BIN)/pytest -q -rP --show-capture=stdout \
		tests/deploy/bucket.py tests/deploy/kubernetes.py tests/deploy/compose.py

soak-proxy: deploy-tools
	$(BIN)/pytest -q tests/deploy/soak.py

# These two fail with no CUDA. They install nothing, and run in the Python that PYTHON names: see
# docs/gpu.md.
ROOTS := PYTHONPATH=$(CURDIR)/services:$(CURDIR)/export:$(CURDIR)/proto$${PYTHONPATH:+:$$PYTHONPATH}
test-gpu:
	TEST_DEVICE=cuda $(ROOTS) $(PYTHON) -m pytest -q tests/on_gpu.py tests/runtime/test_io_binding.py \
		tests/engine/test_stream_invariance.py tests/engine/test_search.py

bench-gpu:
	$(ROOTS) $(PYTHON) -m benchmarks.gpu $(BENCH)

# The images for a GPU hold gigabytes of CUDA, so this is apart from test-deploy.
test-gpu-image: deploy-tools deploy/wheelhouse/filled-gpu
	$(BIN)/pytest -q tests/deploy/gpu_image.py
	cd deploy/wheelhouse && rm nvidia_* onnxruntime_gpu-* filled-gpu

deploy/wheelhouse/filled-gpu: deploy/wheelhouse/filled
	$(BIN)/pip download -q -c constraints.txt -d deploy/wheelhouse '.[gpu,s3]'
	touch $@

format: install
	$(BIN)/ruff check -q --fix-only .
	$(BIN)/ruff format .

# Regenerates docs/cli.md and docs/api.md.
docs: install
	$(BIN)/python docs/generate.py

proto: install
	PATH=$(BIN):$$PATH python -m grpc_tools.protoc -Iproto --python_out=proto \
		--grpc_python_out=proto --mypy_out=proto --mypy_grpc_out=proto proto/recurra/v1/*.proto
	rm proto/recurra/v1/open_inference_pb2_grpc.*

# These three publish the next version of the starters.
taggers: install
	for name in en-pos en-pos-live; do \
		$(BIN)/recurra train tag --recipe $$name --name $$name --models models \
			--train $(call ewt,train) --dev $(call ewt,dev) || exit; \
	done

translator: build/tatoeba/train.tsv
	$(BIN)/recurra train translate --recipe en-zh --name en-zh --models models \
		--train $< --dev build/tatoeba/dev.tsv

recogniser: build/speech/train.csv
	$(BIN)/recurra train transcribe --recipe en-speech --name en-speech --models models \
		--train $< --dev build/speech/dev.csv

# The same recipe, shorter and without one of FSDD's speakers, scored on that speaker.
left-out-speaker: build/speech/train.csv
	$(BIN)/recurra train transcribe --recipe en-speech --name left-out --models build/models --set epochs=30 \
		--train build/speech/left-out-train.csv --dev build/speech/left-out-dev.csv
	$(BIN)/recurra eval left-out build/speech/left-out.csv --models build/models

build/speech/train.csv: $(VENV)/installed
	$(BIN)/python -m benchmarks.data.speech $(AN4) $(FSDD) build/speech

build/tatoeba/train.tsv: $(VENV)/bench-installed
	$(BIN)/python -m benchmarks.data.tatoeba $(TATOEBA) build/tatoeba

$(VENV)/bench-installed: $(VENV)/installed
	$(BIN)/pip install -q -c constraints.txt -e '.[bench]'
	touch $@

# For options, such as a Triton that is already running: make bench BENCH=--help
bench: $(VENV)/bench-installed $(PEERS)/installed build/speech/train.csv build/silero/installed \
		build/sherpa/zipformer2-22m/done
	$(BIN)/python -m benchmarks --peers $(PEERS) --ewt $(call ewt,test) --an4 $(AN4) \
		--corpora $(CORPORA) $(BENCH)

$(PEERS)/installed: benchmarks/peers/install_peers.sh
	$< $(PEERS)
