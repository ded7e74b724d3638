# Shell functions that find a Python and make a virtual environment. To be sourced.

# find_python NAME...: prints the first of these that is Python 3.11 or later, from PATH or from pyenv.
find_python() {
  local name path
  for name in "$@"; do
    while read -r path; do
      if "$path" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
        echo "$path"
        return
      fi
    done < <(command -v "$name" || true; pyenv whence --path "$name" 2>/dev/null || true)
  done
  return 1
}

# make_venv FOLDER: makes a virtual environment there, unless it holds a working one.
make_venv() {
  local python names=(python3 python3.14 python3.13 python3.12 python3.11)
  if "$1/bin/python" -c 'import pip' 2>/dev/null; then return; fi
  if [[ -n ${PYTHON:-} ]]; then names=("$PYTHON"); fi
  if ! python=$(find_python "${names[@]}"); then
    echo "Found no Python 3.11 or later${PYTHON:+ at $PYTHON}. Install one, or set PYTHON to its path." >&2
    return 1
  fi
  "$python" -m venv "$1"
}
