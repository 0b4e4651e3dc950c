#!/usr/bin/env bash
# Other people's HTTP clients and header parsers, which the contract is tested against.
set -euo pipefail
tools="$PWD/target/tools"

command -v curl >/dev/null || apt-get install -y -qq --no-install-recommends curl
command -v npm >/dev/null || apt-get install -y -qq --no-install-recommends nodejs npm

python3 -m pip install --quiet --disable-pip-version-check --upgrade --target "$tools/python" \
    urllib3==2.8.1 http-sf==1.5.0
npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$tools/node" \
    got@14.6.5 ratelimit-header-parser@0.2.1
