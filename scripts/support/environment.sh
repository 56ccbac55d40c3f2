# Sourced with a requirements file. Makes .venv hold what it lists, and sets $root and $python.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
python=$root/.venv/bin/python
stamp=$root/.venv/$1.installed

if [ ! -x "$python" ]; then
  "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
    echo "precisionwrap needs Python 3.11 or later. Set PYTHON to one." >&2
    exit 1
  }
  "${PYTHON:-python3}" -m venv "$root/.venv"
fi
if ! cat "$root"/requirements*.txt | cmp -s - "$stamp"; then
  echo "Installing $1 into .venv, once." >&2
  # torch first, so that no other package's range picks a different build.
  "$python" -m pip install --quiet "$(grep '^torch==' "$root/requirements.txt")" >&2
  "$python" -m pip install --quiet -r "$root/$1" >&2
  cat "$root"/requirements*.txt > "$stamp"
fi
