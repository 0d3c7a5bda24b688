name: Test and publish

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: make test
      - run: make docs
      - uses: actions/upload-pages-artifact@v3
        with:
          path: _build/html

  # mmref's own cells say "ran", so the sweeps behind them must still end as their records say.
  evidence:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - name: Let each sweep make its network namespace
        run: sudo sysctl --ignore kernel.apparmor_restrict_unprivileged_userns=0
      - run: make test-evidence

  publish:
    if: github.event_name == 'push'
    needs: [test, evidence]
    runs-on: ubuntu-latest
    concurrency: pages
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v4
