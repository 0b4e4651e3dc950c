#!/usr/bin/env bash
# The linter and the type checker for HAProxy's Lua action.
set -euo pipefail
tools="$PWD/target/tools"
mkdir -p "$tools/bin"

apt-get install -y -qq --no-install-recommends lua-check
if [[ ! -x "$tools/lua/bin/lua-language-server" ]]; then
    micromamba create -y -q -p "$tools/lua" -c conda-forge lua-language-server=3.17.1
fi
ln -sf "$tools/lua/bin/lua-language-server" "$tools/bin/"
