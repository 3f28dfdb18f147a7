# This workflow has never run. Tests that need ../shared/data skip by name here.
name: test
on: [push, pull_request]
permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: runner.os == 'Windows'
        run: choco install make
      - run: make test PYTHON=python
      - if: ${{ !cancelled() }}
        run: .venv/${{ runner.os == 'Windows' && 'Scripts' || 'bin' }}/simdrt info --check
