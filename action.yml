name: run-tests
description: Run a pytest suite with one process per file, by marker, lane and shard.

inputs:
  ci-marker:
    description: A pytest marker expression. If empty, the job's own CI_MARKER applies.
    default: ""
  lane:
    description: A lane or a partition. If empty, the job's own RUN_TESTS_LANE applies.
    default: ""
  shard:
    description: I/N, to run the I-th of N balanced parts, counting from 1.
    default: ""
  args:
    description: >-
      More arguments, which may end in "-- PYTEST_ARGS". They are split at spaces and quotes as in
      a shell, but nothing in them is expanded or run. On Windows, a back slash is plain text.
    default: ""

runs:
  using: composite
  steps:
    - name: Run the tests
      shell: bash
      # Inputs go through the environment, so that they cannot become part of the script.
      env:
        RUN_TESTS_INPUT_MARKER: ${{ inputs.ci-marker }}
        RUN_TESTS_INPUT_LANE: ${{ inputs.lane }}
        RUN_TESTS_INPUT_SHARD: ${{ inputs.shard }}
        RUN_TESTS_INPUT_ARGS: ${{ inputs.args }}
      run: |
        python=python
        command -v python > /dev/null || python=python3

        if [[ -n $RUN_TESTS_INPUT_MARKER ]]; then export CI_MARKER=$RUN_TESTS_INPUT_MARKER; fi
        if [[ -n $RUN_TESTS_INPUT_LANE ]]; then export RUN_TESTS_LANE=$RUN_TESTS_INPUT_LANE; fi

        # The shard goes first, since all that follows a "--" in args is for pytest.
        arguments=()
        if [[ -n $RUN_TESTS_INPUT_SHARD ]]; then arguments+=(--shard "$RUN_TESTS_INPUT_SHARD"); fi

        # A file and not a pipe, so that a bad quote fails the step.
        words=$(mktemp "${RUNNER_TEMP:-/tmp}/run-tests-args.XXXXXX")
        "$python" -I - > "$words" << 'PYTHON'
        import os, shlex, sys

        lexer = shlex.shlex(os.environ["RUN_TESTS_INPUT_ARGS"].replace("\\\n", ""), posix=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        if os.sep == "\\":
            lexer.escape = ""
        try:
            words = list(lexer)
        except ValueError as error:
            print(f"::error::Cannot split args: {error}. Check its quotes.", file=sys.stderr)
            sys.exit(2)
        sys.stdout.buffer.write(b"".join(os.fsencode(word) + b"\0" for word in words))
        PYTHON
        while IFS= read -r -d '' word; do arguments+=("$word"); done < "$words"
        rm "$words"
        unset "${!RUN_TESTS_INPUT_@}"

        # The tests run in the runner's own Python environment, so it goes into the suite's.
        if ! command -v run-tests > /dev/null; then
          "$python" -m pip install "$GITHUB_ACTION_PATH"
        fi
        # Git Bash would rewrite an argument that starts with a slash, as if it were a path.
        if [[ ${RUNNER_OS:-} == Windows ]]; then export MSYS2_ARG_CONV_EXCL='*'; fi
        # With exec, the signal of a cancelled job reaches the runner, which writes its reports.
        if command -v run-tests > /dev/null; then
          exec run-tests "${arguments[@]}"
        fi
        # pip put the command in a folder that is not on PATH.
        exec "$python" -m testlanes "${arguments[@]}"
