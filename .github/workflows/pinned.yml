name: pinned

on:
  workflow_dispatch:
    inputs:
      megatron:
        description: "Megatron: COMMIT, or REPOSITORY@COMMIT for a fork. Empty: the released version"
      ms_swift:
        description: "ms-swift: likewise"
      mcore_bridge:
        description: "mcore-bridge: likewise"
      paddle:
        description: "Paddle: likewise, and it needs its wheel"
      paddle_wheel:
        description: "Paddle's wheel: URL#sha256=HEX"
      paddleformers:
        description: "PaddleFormers: COMMIT or REPOSITORY@COMMIT"
      paddlefleet:
        description: "PaddleFleet: likewise"
      pin_file:
        description: "A pin file in this repository, which the fields above overrule"
      cases:
        description: "Case filter, as for pytest -k"
        default: glm
      runner:
        description: "Runner label, such as that of a GPU host"
        default: ubuntu-24.04

permissions:
  contents: read

jobs:
  suite:
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - name: Install the harness
        run: ./build.sh harness
      - name: Pin the sources
        env:
          MEGATRON: ${{ inputs.megatron }}
          MS_SWIFT: ${{ inputs.ms_swift }}
          MCORE_BRIDGE: ${{ inputs.mcore_bridge }}
          PADDLE: ${{ inputs.paddle }}
          PADDLE_WHEEL: ${{ inputs.paddle_wheel }}
          PADDLEFORMERS: ${{ inputs.paddleformers }}
          PADDLEFLEET: ${{ inputs.paddlefleet }}
          PIN_FILE: ${{ inputs.pin_file }}
        run: >-
          .venv/bin/align pin --receipt build/evidence/pin-receipt.json "--file=$PIN_FILE" --wheel "paddle=$PADDLE_WHEEL"
          "megatron=$MEGATRON" "ms-swift=$MS_SWIFT" "mcore-bridge=$MCORE_BRIDGE"
          "paddle=$PADDLE" "paddleformers=$PADDLEFORMERS" "paddlefleet=$PADDLEFLEET"
      - name: Run the cases
        id: suite
        env:
          CASES: ${{ inputs.cases }}
        run: .venv/bin/pytest alignment/ -k "$CASES" --align-out build/evidence/runs --junitxml build/evidence/junit.xml
      # Not after a refused pin, which would then read as missing results.
      - name: Write the report
        if: ${{ !cancelled() && steps.suite.outcome != 'skipped' }}
        run: .venv/bin/align report build/evidence/runs --out build/evidence/report
      - name: Write the job summary
        if: ${{ !cancelled() && hashFiles('build/evidence/report/report.md') != '' }}
        run: cat build/evidence/report/report.md >>"$GITHUB_STEP_SUMMARY"
      # The upload follows links: it would send a checkpoint's weights, and each run again as `latest`.
      - name: Remove the links from the evidence
        id: unlink
        if: ${{ always() }}
        run: mkdir -p build/evidence && find build/evidence -type l -delete
      - name: Keep the receipt, the report and the evidence
        if: ${{ always() && steps.unlink.outcome == 'success' }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: evidence-${{ github.run_attempt }}
          path: build/evidence
          retention-days: 30
