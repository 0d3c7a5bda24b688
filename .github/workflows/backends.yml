name: Check against the backends

on:
  schedule:
    - cron: "17 5 * * 1"
  push:
    branches: [main]
    paths: &pinned
      - mmref/tools/catalogue/snapshots/**
      - mmref/maintain/snapshots/**
      - mmref/maintain/evidence/**
      - tests/upstream/**
  pull_request:
    paths: *pinned
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test-backends:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: make test-backends
