# Bakes a pack of kernels without a GPU, and fails unless a server with that pack would compile nothing.
# To use it in your own repository, add kmint as a submodule, copy this file, and change the two variables.
name: cache-hit

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  KMINT_SOURCE: .
  # What `kmint warm` takes, such as: --model models/llama/config.json --tp 8 --target "h100, a100"
  KMINT_INPUTS: cache/demo.json --target h100

jobs:
  cache-hit:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
          persist-credentials: false

      - name: Bake a pack, and check it
        # xargs splits the inputs at spaces, but not inside quotes, and expands nothing.
        run: xargs "$KMINT_SOURCE/scripts/cache-hit" kmint-pack <<<"$KMINT_INPUTS"

      - name: Keep the pack and the JUnit report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: kmint-pack
          path: kmint-pack
