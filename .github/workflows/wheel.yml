# Builds the manylinux wheel, and tries it on a system with the oldest glibc that it claims to run on.
name: wheel

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none

      - run: scripts/wheel dist

      - name: Warm a cache with it, under glibc 2.28
        run: |
          docker run --rm --volume "$PWD:/kmint:ro" --workdir /kmint almalinux:8 bash -euc '
            dnf install --quiet --assumeyes python3.12
            python3.12 -m venv /venv
            /venv/bin/pip install --quiet dist/*.whl "nvidia-cuda-nvrtc==13.0.*"
            /venv/bin/kmint warm cache/demo.json --target h100
            /venv/bin/kmint check cache/demo.json --target h100'

      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
