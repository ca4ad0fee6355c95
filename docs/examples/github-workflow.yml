# Two lanes in shards, on x86 and on ARM, merged into one report.
#
# Copy this to .github/workflows/. It expects run-tests as a submodule at tools/run-tests,
# and lanes named x86 and arm in the suite's config:
#
#   [tool.run-tests.lanes.x86]
#   marker = "not arm_only"
#
#   [tool.run-tests.lanes.arm]
#   marker = "arm_ci"
name: Tests

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.lane }} ${{ matrix.shard }}/${{ matrix.shards }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      # The merged report needs every shard to finish.
      fail-fast: false
      matrix:
        include:
          - { lane: x86, runner: ubuntu-24.04, shard: 1, shards: 3 }
          - { lane: x86, runner: ubuntu-24.04, shard: 2, shards: 3 }
          - { lane: x86, runner: ubuntu-24.04, shard: 3, shards: 3 }
          - { lane: arm, runner: ubuntu-24.04-arm, shard: 1, shards: 2 }
          - { lane: arm, runner: ubuntu-24.04-arm, shard: 2, shards: 2 }
    env:
      PART: ${{ matrix.lane }}-${{ matrix.shard }}
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: true
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install the suite
        run: python -m pip install -e .
      - uses: ./tools/run-tests
        with:
          lane: ${{ matrix.lane }}
          shard: ${{ matrix.shard }}/${{ matrix.shards }}
          # The run stops itself before the job is killed, so that it still writes its results.
          # The logs stay on this machine, and only this job's own page can hold them.
          args: >-
            --jobs auto
            --run-timeout 50m
            --json results/${{ env.PART }}.json
            --html results/${{ env.PART }}.html
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results-${{ env.PART }}
          path: results/
          if-no-files-found: error
          overwrite: true

  report:
    needs: test
    if: always()
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: true
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install run-tests
        run: python -m pip install ./tools/run-tests
      - uses: actions/download-artifact@v5
        with:
          pattern: results-*
          path: results
          merge-multiple: true
      # Exits 1 if a test failed, or if a shard or a lane is missing.
      - name: Merge the results
        run: run-tests report results/*.json --junit-xml report/junit.xml --html report/index.html
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report
          path: report/
          overwrite: true
      # So that this job can be the one required check, whatever kept another from passing.
      - name: Require every test job
        if: needs.test.result != 'success'
        run: exit 1
