# shellcheck shell=bash
# What .ci/run and .ci/full share. They work on copies, in environments that they make themselves.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CI=true PIP_QUIET=2 SKBUILD_CMAKE_DEFINE=PORTAKERN_WERROR=ON
# Most of what is installed is never imported. The rest is compiled once, and not in every process.
export PIP_COMPILE=false
unset PYTHONDONTWRITEBYTECODE
# Compilers make many small allocations, and idle BLAS threads spin on a core that a test needs.
export GLIBC_TUNABLES=glibc.malloc.tcache_count=1000:glibc.malloc.mxfast=0 OPENBLAS_NUM_THREADS=1
export JAX_TRACEBACK_IN_LOCATIONS_LIMIT=0 # Only a profiler reads those of compiled programs.
# Downloads, C++ objects and the tests' XLA programs are kept between runs. Other caches are not.
export HF_HOME="${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}"
export PIP_CACHE_DIR="${PIP_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/pip}"
export CCACHE_DIR="${CCACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/ccache}"
export programs="${XDG_CACHE_HOME:-$HOME/.cache}/portakern-ci"
mkdir -p "$programs" && find "$programs" -type f -atime +14 -delete
export XDG_CACHE_HOME="$work/cache"
# Every install builds the same kernels. ccache sees that if their relative paths agree.
export CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR="$work"
export SKBUILD_BUILD_DIR=build/ci

find_python() {
  local candidate conda=$work/python$1
  # conda-forge's Python comes first, because it is an optimised build and pyenv's is not.
  if command -v micromamba >/dev/null && [ ! -d "$conda" ]; then
    micromamba create -q -y -p "$conda" -c conda-forge "python=$1" >&2 || rm -rf "$conda"
  fi
  for candidate in "$conda/bin/python3" "python$1" \
    "${PYENV_ROOT:-$HOME/.pyenv}/versions/$1".*/bin/python3; do
    "$candidate" -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null && return
  done
  echo "Install Python $1, or micromamba." >&2
  return 1
}

# Makes a copy of the project, which is named after the version $1 of its python3.
make_copy() {
  local python
  python=$(find_python "$1")
  mkdir "$work/$1" "$work/$1.bin"
  git ls-files -z --cached --others --exclude-standard | tar --null --ignore-failed-read -T - -c | tar -x -C "$work/$1"
  printf '#!/bin/sh\nexec "%s" "$@"\n' "$python" >"$work/$1.bin/python3"
  chmod +x "$work/$1.bin/python3"
}

# Runs the README's one-line command that matches $2, in the copy $1.
readme_command() {
  local command
  command=$(grep -m1 "^python3 -m venv .*$2" README.md)
  (cd "$work/$1" && rm -rf build && PATH="$work/$1.bin:$PATH" bash -ec "$command")
}

# Runs a command in the copy $1, with its environment.
inside() { (cd "$work/$1" && PATH="$PWD/.venv/bin:$PATH" "${@:2}"); }

# Compiling is most of the tests' time. A program is found again by its HLO, flags and jaxlib.
keep_programs() {
  export JAX_COMPILATION_CACHE_DIR=$programs JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0
}

# Spares LLVM's optimiser, but for the tests that ask for it. XLA's own passes all run.
compiling_quickly() { JAX_DISABLE_MOST_OPTIMIZATIONS=true "$@"; }

# Runs each argument as a command, and prints its output when it ends.
in_turn() {
  local step log status
  for step in "$@"; do
    log=$(mktemp -p "$work") status=0 SECONDS=0
    bash -euo pipefail -c "$step" >"$log" 2>&1 || status=255
    printf '\n== %s (%d s, status %d)\n%s\n' "$step" "$SECONDS" "$status" "$(cat "$log")"
    [ "$status" = 0 ] || return "$status"
  done
}

# Each argument is a list of steps with commas between. The lists run one to a core.
side_by_side() {
  # shellcheck disable=SC2046
  export -f $(compgen -A function)
  # shellcheck disable=SC2016
  printf '%s\n' "$@" | work=$work xargs -d '\n' -n 1 -P "$(nproc)" \
    bash -c 'IFS=, read -ra steps <<<"$0" && in_turn "${steps[@]}"'
}

first_command() {
  readme_command "$1" generate 2>&1 | tee "$work/$1.answer"
  grep -q Paris "$work/$1.answer"
  grep -q matmul=native "$work/$1.answer"
}

# Each argument is FILE=PACKAGES: Debian's names for a command, or a path, that may be missing.
require() {
  local each names packages=() as_root=(env)
  for each in "$@"; do
    read -ra names <<<"${each#*=}"
    [[ $each == /* && -e ${each%%=*} ]] || command -v "${each%%=*}" >/dev/null || packages+=("${names[@]}")
  done
  [ ${#packages[@]} != 0 ] || return 0
  [ "$(id -u)" = 0 ] || as_root=(sudo env)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends \
    "${packages[@]}" >/dev/null
}

require c++=g++ ccache=ccache "cmake=cmake make"
