# These targets need only Python 3 and make. uv, installed into the checkout, finds or downloads the other interpreters.
PYTHON ?= python3
UV := .venv-uv/bin/uv
PYTEST := -m pytest -n auto --dist loadfile

# $(call install,VERSION,REQUIREMENTS) builds the environment that holds the target.
# A pyenv shim starts only the version that PYENV_VERSION selects.
define install
	@PYENV_VERSION=$(1) $(UV) venv --quiet --clear --no-project --python $(1) $(@D) || \
		{ echo "error: this needs Python $(1), which uv cannot find or download. Install it and run make again." >&2; exit 1; }
	$(UV) pip install --quiet --python $(@D)/bin/python --editable $(2)
	@touch $@
endef

.PHONY: demo test test-legacy

demo: .venv-demo/ready
	.venv-demo/bin/paddlemap export examples/classifier -o build/classifier.onnx
	.venv-demo/bin/python examples/run_classifier.py build/classifier.onnx

test: .venv/ready
	.venv/bin/python $(PYTEST)

# Paddle 2.6 saves the legacy format.
test-legacy: .venv-paddle2/ready
	.venv-paddle2/bin/python $(PYTEST) tests/mappers

# Outside the checkout, where .python-version cannot make pyenv select a version that is not installed.
$(UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.venv-uv"
	.venv-uv/bin/python -m pip install --quiet uv

# Each environment has the newest Python that its libraries have wheels for.
.venv-demo/ready: pyproject.toml setup.py .python-version | $(UV)
	$(call install,$(shell cat .python-version),".[onnxruntime]")

.venv/ready: pyproject.toml setup.py | $(UV)
	$(call install,3.13,".[test]")

.venv-paddle2/ready: pyproject.toml setup.py | $(UV)
	$(call install,3.12,".[test]" paddlepaddle==2.6.2)

.venv-latest/ready: pyproject.toml setup.py | $(UV)
	$(call install,3.15,".[test]")
