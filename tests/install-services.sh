#!/bin/sh
# Installs the servers that the tests start, unless they are on PATH, into the ignored folder .tools.
cd "$(dirname "$0")/.." || exit 1

from_conda_forge() { # program, package
    if command -v "$1" >/dev/null || [ -x ".tools/$2/bin/$1" ]; then return; fi
    for conda in micromamba mamba conda; do
        if command -v "$conda" >/dev/null; then
            echo "Installing $2 from conda-forge into .tools/$2"
            "$conda" create --yes --quiet --prefix "$PWD/.tools/$2" --override-channels --channel conda-forge "$2" && return
            rm -rf ".tools/$2"
        fi
    done
    echo "No $1, and no micromamba, mamba or conda that could install it: the tests that need it will be skipped."
}

from_conda_forge mongod mongodb
from_conda_forge weed seaweedfs

if ! command -v omniboard >/dev/null && [ ! -x .tools/omniboard/node_modules/.bin/omniboard ]; then
    if command -v npm >/dev/null; then
        echo "Installing omniboard from npm into .tools/omniboard"
        mkdir -p .tools/omniboard
        npm install --prefix .tools/omniboard --ignore-scripts --no-audit --no-fund --no-update-notifier \
            --loglevel error omniboard@2.16.1 || rm -rf .tools/omniboard
    else
        echo "No omniboard, and no npm that could install it: the tests that need it will be skipped."
    fi
fi
