# Shared by the scripts under tests/. Source it; it moves to the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export INTERPOSE_TOOLS="${INTERPOSE_TOOLS:-$HOME/.cache/interpose-tools}"
mkdir -p "$INTERPOSE_TOOLS"

# once NAME COMMAND...: fill $INTERPOSE_TOOLS/NAME by running COMMAND, unless the same
# command has succeeded before. Changing a pinned version changes the command.
once() (
  dir="$INTERPOSE_TOOLS/$1"
  shift
  exec 9>"$dir.lock"
  flock 9
  [ "$(cat "$dir/.installed" 2>/dev/null)" = "$*" ] && exit 0
  rm -rf "$dir"
  mkdir -p "$dir"
  "$@"
  echo "$*" >"$dir/.installed"
)

# apt_install PACKAGE...: install the Debian packages that are missing.
apt_install() (
  dpkg -s "$@" >/dev/null 2>&1 && exit 0
  exec 9>"$INTERPOSE_TOOLS/apt.lock"
  flock 9
  sudo=$([ "$(id -u)" = 0 ] || echo sudo)
  $sudo apt-get update -qq
  $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
)

# npm_install PACKAGE...: a COMMAND for once, which sets dir.
npm_install() { npm install --prefix "$dir" --no-audit --no-fund --loglevel=error "$@"; }

# check_out COMMIT FOLDER: a COMMAND for once. It copies one folder of the git repository $REPOSITORY.
check_out() {
  git clone -q --no-checkout "$REPOSITORY" "$dir/clone"
  git -C "$dir/clone" archive --prefix "$2/" "$1:$2" | tar -x -C "$dir"
  rm -rf "$dir/clone"
}

# venv NAME PYTHON REQUIREMENT...: make the virtual environment $INTERPOSE_TOOLS/NAME.
venv() {
  once uv _make_uv uv==0.13.8
  once "$1" _make_venv "$@"
}

# harbor_venv: install Harbor, which needs Python 3.12, as $INTERPOSE_TOOLS/harbor.
harbor_venv() {
  local python
  for python in python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python ''; do
    "$python" -c '' 2>/dev/null && break
  done
  if [ -z "$python" ]; then
    once python3.12 micromamba create -q -y -p "$INTERPOSE_TOOLS/python3.12/env" -c conda-forge python=3.12
    python=$INTERPOSE_TOOLS/python3.12/env/bin/python
  fi
  venv harbor "$python" harbor==0.26.0
}

# beside_torch NAME REQUIREMENT... -- REQUIREMENT...: make a virtual environment that also sees the training
# suite's CPU torch. The requirements after -- come without their dependencies, which would need a GPU.
beside_torch() { once "$1" _make_beside_torch "${@:2}"; }

_make_beside_torch() {
  local install=("$INTERPOSE_TOOLS/uv/bin/uv" pip install -q --compile-bytecode --python "$dir/bin/python") whole=()
  "$INTERPOSE_TOOLS/uv/bin/uv" venv -q --system-site-packages --python "$INTERPOSE_TOOLS/training/env/bin/python" "$dir"
  while [ "$1" != -- ]; do
    whole+=("$1")
    shift
  done
  "${install[@]}" "${whole[@]}"
  "${install[@]}" --no-deps "${@:2}"
}

_make_uv() {
  python3 -m venv "$INTERPOSE_TOOLS/uv"
  "$INTERPOSE_TOOLS/uv/bin/pip" install -q "$1"
}

_make_venv() {
  local uv="$INTERPOSE_TOOLS/uv/bin/uv" dir="$INTERPOSE_TOOLS/$1"
  "$uv" venv -q --no-python-downloads --python "$2" "$dir"
  "$uv" pip install -q --python "$dir/bin/python" "${@:3}"
}

# offline [NAME=VALUE...] COMMAND...: run COMMAND in a network namespace that has only
# loopback, with a scratch home and none of the caller's variables but PATH and Go's build settings.
offline() {
  apt_install iproute2
  local home status=0 user=()
  home=$(mktemp -d)
  [ "$(id -u)" = 0 ] || user=(--map-root-user)
  env -i PATH="$(python3 -c 'import os, sys; print(os.path.dirname(sys.executable))'):$PATH" \
    HOME="$home" LANG=C.UTF-8 INTERPOSE_TOOLS="$INTERPOSE_TOOLS" \
    GOCACHE="$(go env GOCACHE)" GOMODCACHE="$(go env GOMODCACHE)" GOFLAGS="$(go env GOFLAGS)" CGO_CFLAGS="$(go env CGO_CFLAGS)" \
    unshare "${user[@]}" --net sh -c 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec env "$@"' sh "$@" || status=$?
  rm -rf "$home"
  return "$status"
}
