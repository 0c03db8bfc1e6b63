# Sourced by the commands beside it, which then need only Python 3.11 or later (or $PYTHON).

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
uv_requirement="uv==0.13.15"
# For pytest. A file stays in one process, since its tests share servers and logs. The order of
# the files is that of tests/conftest.py.
on_all_cores=(--numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder)
export PATH="$PATH:$root/.cache/minio/bin" # Where .ci/run puts MinIO.

# extras GROUP
# The extras that are installed with a dependency group of pyproject.toml.
extras() {
  case $1 in
    test | oldest) echo "dask,gcs,pandas,s3" ;;
    newest | peers) echo "pandas" ;;
  esac
}

# environment GROUP
# Makes a virtual environment with this checkout and a dependency group in it, at the versions in
# requirements/, unless it is up to date. Sets $bin to its commands.
environment() {
  local group=$1 python=${PYTHON:-python3} folder lock project stamp
  folder="$root/.venv-$group" lock="requirements/$group.txt"
  [ "$group" = test ] && folder="$root/.venv"
  [ -f "$root/$lock" ] || lock=requirements/test.txt # The examples need a part of it.
  project=$(extras "$group")
  project=".${project:+[$project]}"
  bin="$folder/bin"
  stamp=$({ echo "$root $python $project"; cat "$root/pyproject.toml" "$root/$lock"; } | cksum)
  [ "$(cat "$folder/stamp" 2>/dev/null)" = "$stamp" ] && return
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "summarystore needs Python 3.11 or later. Install it, or point PYTHON at it." >&2
    exit 1
  fi
  echo "Setting up $folder ..." >&2
  "$python" -m venv --clear "$folder"
  "$bin/python" -m pip install --quiet --disable-pip-version-check "$uv_requirement"
  if [ "$group" = peers ]; then
    # pip honours a machine's own wheel folders, and so finds torch's CPU build if it is there.
    "$bin/python" -m pip install --quiet --disable-pip-version-check --no-deps \
      "$(grep -o 'torch==[0-9.]*' "$root/pyproject.toml")"
  fi
  # Where Python may not write bytecode, each import would compile its module again. Elsewhere it
  # is cheaper to leave that to the first import, since most modules are never imported.
  (cd "$root" && "$bin/uv" pip install --quiet ${PYTHONDONTWRITEBYTECODE:+--compile-bytecode} \
    --python "$bin/python" --editable "$project" --group "$group" --constraints "$lock")
  echo "$stamp" >"$folder/stamp"
}

# environment_over_own_jax
# Makes a virtual environment that sees the packages of the caller's Python, and adds only what the
# JAX tests need besides. The locked environments will not do, since their jax has only the CPU.
# Sets $bin to its commands.
environment_over_own_jax() {
  local python=${PYTHON:-python3} folder="$root/.venv-accelerator" pins stamp
  if ! pins=$("$python" -c '
import importlib.metadata, sys
assert sys.version_info >= (3, 11)
for name in "jax", "jaxlib":
    print(f"{name}=={importlib.metadata.version(name)}")' 2>/dev/null); then
    echo "$python is not a Python 3.11 or later with jax. Activate the environment that has your" \
      "CUDA or TPU build of jax, or point PYTHON at its python." >&2
    exit 1
  fi
  bin="$folder/bin"
  stamp=$({ echo "$root $(command -v "$python") $pins"; cat "$root/pyproject.toml"; } | cksum)
  [ "$(cat "$folder/stamp" 2>/dev/null)" = "$stamp" ] && return
  echo "Setting up $folder, over the packages of $python ..." >&2
  "$python" -m venv --clear "$folder"
  # --system-site-packages would not show the packages of another virtual environment.
  "$python" -c '
import sys
for path in filter(None, sys.path):
    print(f"import site; site.addsitedir({path!r})")' \
    >"$("$bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/own_jax.pth"
  {
    echo "$pins"
    printf '%s\n' equinox flax optax "pytest>=9" pytest-xdist
    "$bin/python" -c '
import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' <"$root/pyproject.toml"
  } >"$folder/requirements.txt"
  # Unlike uv, pip counts what it can import as installed. It never removes what lies outside.
  "$bin/python" -m pip install --quiet --disable-pip-version-check -r "$folder/requirements.txt"
  echo "$stamp" >"$folder/stamp"
}
