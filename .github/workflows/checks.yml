name: checks

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - name: Lint, tests and the CPU suite
        run: ./build.sh test --align-out build/evidence/runs --junitxml build/evidence/junit.xml
      # The upload follows links: it would send a checkpoint's weights, and each run again as `latest`.
      - name: Remove the links from the evidence
        id: unlink
        if: ${{ always() }}
        run: mkdir -p build/evidence && find build/evidence -type l -delete
      - name: Keep the evidence
        if: ${{ failure() && steps.unlink.outcome == 'success' }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: evidence-${{ github.run_attempt }}
          path: build/evidence
          retention-days: 14
