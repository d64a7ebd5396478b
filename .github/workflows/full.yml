name: Every test

on:
  schedule:
    - cron: "17 3 * * 0" # weekly
  workflow_dispatch:

permissions:
  contents: read

jobs:
  full:
    runs-on: ubuntu-latest
    container: python:3.12-bookworm
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v4
      - run: .ci/full
