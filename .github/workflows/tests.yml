# Everything that a change must pass without a GPU.
name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none

      - name: Make room for PyTorch and the compilers
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet

      - run: .ci/run
