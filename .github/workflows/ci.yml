name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  checks:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
  minimum-rust:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.88 --profile minimal --target x86_64-unknown-none
      - run: cargo +1.88 check --all-features
      - run: cargo +1.88 check --no-default-features --features serde --target x86_64-unknown-none
