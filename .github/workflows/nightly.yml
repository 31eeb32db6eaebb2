name: nightly

on:
  schedule:
    - cron: "17 19 * * *"
  workflow_dispatch:
    inputs:
      retire:
        description: "A case that was removed on purpose, and should no longer count as missing"

permissions:
  contents: read

# Each night adds to the history of the one before.
concurrency:
  group: nightly

jobs:
  suite:
    runs-on: ${{ vars.ALIGN_NIGHTLY_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - name: Restore the history
        uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: build/history
          key: history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: history-
      - name: Install the harness
        run: ./build.sh harness
      # Unlike `align setup`, this undoes the pins that another job left on a self-hosted runner.
      - name: Install the released versions
        run: .venv/bin/align pin --mode released --receipt build/evidence/pin-receipt.json
      - name: Run every case
        id: suite
        run: .venv/bin/pytest alignment/ --align-out build/evidence/runs --junitxml build/evidence/junit.xml
      - name: Write the report
        if: ${{ !cancelled() && steps.suite.outcome != 'skipped' }}
        env:
          RETIRE: ${{ inputs.retire }}
        run: >-
          .venv/bin/align report build/evidence/runs --history build/history --out build/report
          ${RETIRE:+"--retire=$RETIRE"}
      - name: Write the job summary
        if: ${{ !cancelled() && hashFiles('build/report/report.md') != '' }}
        run: cat build/report/report.md >>"$GITHUB_STEP_SUMMARY"
      - name: Save the history
        if: ${{ !cancelled() && hashFiles('build/history/**') != '' }}
        uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: build/history
          key: history-${{ github.run_id }}-${{ github.run_attempt }}
      # A cache can be evicted, so the history goes with the report too.
      - name: Keep the report
        if: ${{ always() }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: report-${{ github.run_attempt }}
          path: |
            build/report
            build/history
            build/evidence/pin-receipt.json
      # The upload follows links: it would send a checkpoint's weights, and each run again as `latest`.
      - name: Remove the links from the evidence
        id: unlink
        if: ${{ always() }}
        run: mkdir -p build/evidence && find build/evidence -type l -delete
      - name: Keep the evidence
        if: ${{ (failure() || cancelled()) && steps.unlink.outcome == 'success' }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: evidence-${{ github.run_attempt }}
          path: build/evidence
          retention-days: 14
