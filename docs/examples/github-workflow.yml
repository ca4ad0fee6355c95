# Two lanes in balanced shards, on x86 and on ARM, merged into one report.
#
# A push to main runs everything, and leaves its results and records in the cache. A pull request
# runs only the files that its change may affect, and its report marks what is new.
#
# Copy this to .github/workflows/. It expects run-tests as a submodule at tools/run-tests,
# pytest-cov among the suite's packages, and lanes named x86 and arm in the suite's config:
#
#   [tool.run-tests.lanes.x86]
#   marker = "not arm_only"
#
#   [tool.run-tests.lanes.arm]
#   marker = "arm_ci"
#
#   [tool.coverage.run]
#   relative_files = true
name: Tests

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  # Shards must all use the same durations, even if main gets a newer run meanwhile.
  plan:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      # Empty on a first run.
      last-run: ${{ steps.find.outputs.cache-matched-key }}
    steps:
      - id: find
        uses: actions/cache/restore@v5
        with:
          path: last-run
          key: last-run-
          restore-keys: last-run-
          lookup-only: true

  test:
    name: ${{ matrix.lane }} ${{ matrix.shard }}/${{ matrix.shards }}
    needs: plan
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
      - uses: actions/checkout@v6
        with:
          submodules: true
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install the suite
        run: python -m pip install -e .
      - uses: actions/cache/restore@v5
        if: needs.plan.outputs.last-run
        with:
          path: last-run
          key: ${{ needs.plan.outputs.last-run }}
          fail-on-cache-miss: true
      - name: Use the records of main
        if: needs.plan.outputs.last-run && github.event_name == 'pull_request'
        run: mkdir -p .run-tests && cp -r last-run/changed .run-tests/
      - uses: ./tools/run-tests
        with:
          lane: ${{ matrix.lane }}
          shard: ${{ matrix.shard }}/${{ matrix.shards }}
          # The run stops itself before the job is killed, so that it still writes its results.
          # The logs stay on this machine, and only this job's own page can hold them.
          args: >-
            --jobs auto
            --changed
            --run-timeout 50m
            ${{ needs.plan.outputs.last-run && '--durations-from last-run/results.json' || '' }}
            --json parts/results/${{ env.PART }}.json
            --html parts/pages/${{ env.PART }}.html
            -- --cov --cov-report=
      - name: Gather the records and the coverage
        if: always() && github.event_name == 'push'
        run: |
          mkdir -p parts/coverage .run-tests/changed
          cp -r .run-tests/changed parts/
          if [ -f .coverage ]; then cp .coverage "parts/coverage/$PART"; fi
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: parts-${{ env.PART }}
          path: parts/
          if-no-files-found: error
          overwrite: true

  report:
    needs: [plan, test]
    if: always()
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
        with:
          submodules: true
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install run-tests
        run: python -m pip install ./tools/run-tests coverage
      - uses: actions/cache/restore@v5
        if: needs.plan.outputs.last-run
        with:
          path: last-run
          key: ${{ needs.plan.outputs.last-run }}
      - uses: actions/download-artifact@v8
        with:
          pattern: parts-*
          path: parts
          merge-multiple: true
      # Exits 1 if a test failed, or if a shard or a lane is missing.
      # A cancelled job signals only the step's own process, hence the exec.
      - name: Merge the results
        run: |
          baseline=()
          if [ -f last-run/results.json ]; then baseline=(--baseline last-run/results.json); fi
          exec run-tests report parts/results "${baseline[@]}" \
            --json report/results.json --junit-xml report/junit.xml --html report/index.html
      # A pull request has no coverage for the files that it left out.
      - name: Combine the coverage
        if: ${{ !cancelled() && github.event_name == 'push' }}
        run: coverage combine parts/coverage/* && coverage html -d report/coverage
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: report
          path: report/
          overwrite: true
      - name: Keep this run for the next
        id: keep
        if: ${{ !cancelled() && github.event_name == 'push' && hashFiles('report/results.json') }}
        run: |
          rm -rf last-run && mkdir -p last-run parts/changed
          cp -r report/results.json parts/changed last-run/
      - uses: actions/cache/save@v5
        if: ${{ !cancelled() && steps.keep.outcome == 'success' }}
        with:
          path: last-run
          key: last-run-${{ github.run_id }}-${{ github.run_attempt }}
      # So that this job can be the one required check, whatever kept another from passing.
      - name: Require every test job
        if: needs.test.result != 'success'
        run: exit 1
