name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        # The second's wheels also serve every later Python.
        python: ["3.11", "3.12"]
    container: python:${{ matrix.python }}-bookworm
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: apt-get update && apt-get install -y --no-install-recommends clang-22 lld-22 clang-tools-22
      - run: for kind in sdist cpu rocm cuda all; do tools/make_wheel.sh "$kind"; done
      - run: for file in dist/*; do tools/try_install.sh "$file"; done
      - run: git config --global --add safe.directory '*' && tools/try_install.sh "git+file://$PWD"
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.python }}
          path: dist

  # The ROCm kernels are left out, as no MI300X has an Arm host.
  arm:
    runs-on: ubuntu-24.04-arm
    strategy:
      matrix:
        python: ["3.11", "3.12"]
    container: python:${{ matrix.python }}-bookworm
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: for kind in cpu cuda; do tools/make_wheel.sh "$kind"; done
      - run: for file in dist/*; do tools/try_install.sh "$file"; done
      - uses: actions/upload-artifact@v4
        with:
          name: dist-arm-${{ matrix.python }}
          path: dist

  macos:
    runs-on: macos-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: tools/try_install.sh .
