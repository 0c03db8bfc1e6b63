# Sourced by the commands beside it, which then need only Python 3.11 or later (or $PYTHON).

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# environment NAME REQUIREMENT...
# Makes the virtual environment $root/NAME with this checkout and the requirements in it, unless
# it is up to date, and sets $bin to its commands.
environment() {
  local folder="$root/$1" python=${PYTHON:-python3} stamp
  shift
  bin="$folder/bin"
  stamp=$({ echo "$root $python $*"; cat "$root/pyproject.toml"; } | cksum)
  [ "$(cat "$folder/stamp" 2>/dev/null)" = "$stamp" ] && return
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "summarystore needs Python 3.11 or later. Install it, or point PYTHON at it." >&2
    exit 1
  fi
  echo "Setting up $folder ..." >&2
  "$python" -m venv --clear "$folder"
  "$bin/python" -m pip install --quiet --disable-pip-version-check uv
  if [[ " $* " == *" --group peers "* ]]; then
    # pip honours a machine's own wheel folders, and so finds torch's CPU build if it is there.
    "$bin/python" -m pip install --quiet --disable-pip-version-check --no-deps \
      "$(grep -o 'torch==[0-9.]*' "$root/pyproject.toml")"
  fi
  (cd "$root" && "$bin/uv" pip install --quiet --python "$bin/python" --editable . "$@")
  echo "$stamp" >"$folder/stamp"
}
