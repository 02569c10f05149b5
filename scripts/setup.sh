#!/usr/bin/env bash
set -euo pipefail

usage() {
    cat <<'EOF'
usage: bash scripts/setup.sh [--cpu | --gpu] [--dev] [--claude-code] [--codex]

Installs miles and its locked dependencies in .venv, or in $MILES_VENV. Does nothing if they are up to date.

  --cpu          the slim set (the default without an NVIDIA GPU)
  --gpu          the full set (the default with one)
  --dev          the test and lint tools too
  --claude-code  the pinned Claude Code too, with npm
  --codex        the pinned Codex too, with npm
EOF
}

readonly PYTHON_VERSIONS=(3.11 3.12) # In order of preference.
readonly ANY_PYTHON='Python 3.11 or 3.12'
readonly MIN_GLIBC=2.34 # SGLang's wheels
readonly MIN_DRIVER=580 # CUDA 13
# The environment and the downloads it is made from, with a CUDA build of torch in both sets.
readonly CPU_DISK_GIB=10
readonly GPU_DISK_GIB=18
# For each agent.harness: its package on npm, and its program.
declare -rA HARNESSES=([claude-code]='@anthropic-ai/claude-code claude' [codex]='@openai/codex codex')

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
venv=${MILES_VENV:-$root/.venv}
[[ $venv == /* ]] || venv=$PWD/$venv
venv=${venv%/}
state=$venv/miles-setup
log=$state/install.log
obtained=$venv-python

say() { echo "setup: $*" >&2; }
refuse() { say "$@"; exit 2; }
have() { command -v "$1" >/dev/null; }
at_least() { printf '%s\n' "$2" "$1" | sort --check=quiet --version-sort; }
recorded() { cat "$state/$1" 2>/dev/null || true; }

# Prints nothing unless the driver answers and has a GPU.
driver_version() {
    local versions
    have nvidia-smi || return 0
    if versions=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>&1); then
        grep -m1 -E '^[0-9]+\.' <<<"$versions" || true
    else
        say "nvidia-smi finds no usable GPU: $versions"
    fi
}

check_platform() {
    local system libc
    system="$(uname -s) $(uname -m)"
    [[ $system == "Linux x86_64" ]] ||
        refuse "this machine is $system, and the locked packages are for Linux x86_64. Use such a machine."
    libc=$(getconf GNU_LIBC_VERSION 2>/dev/null) || libc="no glibc"
    if [[ $libc != glibc* ]] || ! at_least "${libc#glibc }" $MIN_GLIBC; then
        refuse "this system has $libc, and SGLang needs glibc $MIN_GLIBC or newer." \
            "Use Ubuntu 22.04, Debian 12, RHEL 9 or later, or a container of one."
    fi
}

check_driver() {
    if [[ -z $1 ]]; then
        say "no NVIDIA driver is in use here. The machine that runs this set needs version $MIN_DRIVER or newer."
    elif ! at_least "$1" $MIN_DRIVER; then
        refuse "the NVIDIA driver is $1, and CUDA 13 needs $MIN_DRIVER or newer." \
            "Upgrade the driver, or run 'bash scripts/setup.sh --cpu' to do without the GPU."
    fi
}

check_disk() {
    local folder=$venv needed=$CPU_DISK_GIB free_kib used_kib=0
    [[ $1 == cpu ]] || needed=$GPU_DISK_GIB
    until [[ -d $folder ]]; do folder=$(dirname "$folder"); done
    [[ -w $folder ]] || refuse "$folder is not writable. Set MILES_VENV to a folder that is."
    [[ ! -d $venv ]] || used_kib=$(du -sk "$venv" | cut -f1)
    free_kib=$(df -Pk "$folder" | awk 'NR == 2 { print $4 }')
    ((free_kib + used_kib >= needed << 20)) ||
        refuse "$folder has $((free_kib >> 20)) GiB free, and the $1 set needs $needed." \
            "Free some space, or set MILES_VENV to a folder on a larger disk."
}

# Debian and Ubuntu package ensurepip apart from Python, and a Python built by hand may lack the other modules.
usable_python() {
    "$1" -c "import bz2, ctypes, ensurepip, lzma, sqlite3, ssl, sys
sys.exit('%d.%d' % sys.version_info[:2] not in sys.argv[1:])" "${@:2}" 2>/dev/null
}

check_folder() {
    if [[ -f $venv/pyvenv.cfg ]]; then
        usable_python "$venv/bin/python" "${PYTHON_VERSIONS[@]}" ||
            refuse "$venv has no working $ANY_PYTHON. Delete it, or set MILES_VENV to a new folder."
    elif [[ -e $venv && -n $(ls -A "$venv") ]]; then
        refuse "$venv exists and is not a virtual environment. Set MILES_VENV to a new folder."
    fi
}

find_python() {
    local version candidates candidate
    for version in "${PYTHON_VERSIONS[@]}"; do
        mapfile -t candidates < <(
            type -ap "python$version" python3 || true
            printf '%s\n' "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python
            printf '%s\n' "$obtained"/{conda,cpython-*}/bin/python
            uv python find --system --no-project "$version" 2>/dev/null || true
        )
        for candidate in "${candidates[@]}"; do
            if usable_python "$candidate" "$version"; then
                echo "$candidate"
                return
            fi
        done
    done
    return 1
}

obtain_python() {
    local conda uv=uv version=${PYTHON_VERSIONS[0]}
    say "no usable $ANY_PYTHON found; downloading one into $obtained"
    for conda in micromamba mamba conda; do
        have $conda || continue
        $conda create --yes --quiet --prefix "$obtained/conda" --override-channels --channel conda-forge \
            "python=$version" && return
    done
    if ! have uv; then
        uv=$obtained/uv/bin/uv
        [[ -x $uv ]] || python3 -m pip install --quiet --target "$obtained/uv" uv || return
    fi
    "$uv" python install --no-bin --install-dir "$obtained" "$version"
}

create_venv() {
    local python
    if ! python=$(find_python); then
        obtain_python >&2 || true
        python=$(find_python) ||
            refuse "could not find or download $ANY_PYTHON. Install it with its venv module, or install" \
                "uv, micromamba or pip (Debian and Ubuntu: apt-get install python3-pip), and run this again."
    fi
    say "creating $venv with $python"
    "$python" -m venv "$venv"
}

# On a terminal, each line takes the place of the one before.
show_progress() {
    local line
    while IFS= read -r line; do
        [[ ! -t 2 ]] || printf '\r\e[K  %.76s' "$line" >&2
    done
    [[ ! -t 2 ]] || printf '\r\e[K' >&2
}

# logged NAME COMMAND...
logged() {
    "${@:2}" 2>&1 | tee --append "$log" | show_progress && return
    tail --lines=20 "$log" | cut -c1-300 >&2
    say "$1 failed. Its last lines are above, and all are in $log. Run this again to continue from here."
    exit 1
}

# A lock is passed as constraints, not as a list to install: a CPU build of torch then leaves out CUDA's libraries.
pip_install() {
    logged pip "$venv/bin/python" -m pip install --compile --disable-pip-version-check \
        --constraint "$root/requirements/$package_set.lock" "$@"
}

install_packages() {
    : >"$log"
    say "[1/4] installing pip and setuptools; pip's output goes to $log"
    pip_install --requirement "$root/requirements/build.in"
    say "[2/4] installing the $package_set set; the first time takes minutes"
    if [[ $package_set == cpu ]]; then
        # pip would list every CUDA package that SGLang declares as missing.
        pip_install --no-warn-conflicts --requirement "$root/requirements/cpu.in"
        pip_install --no-deps "$(grep '^sglang==' "$root/requirements/gpu.lock")"
    else
        pip_install --requirement <("$venv/bin/python" -c 'import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' <"$root/pyproject.toml")
    fi
    say "[3/4] installing miles"
    pip_install --no-deps --no-build-isolation --editable "$root"
    say "[4/4] compiling miles"
    "$venv/bin/python" -m compileall -q "$root/miles" "$root/slime_bridge"
}

install_harness() {
    local package program version
    read -r package program <<<"${HARNESSES[$1]}"
    version=$(<"$root/miles/agents/$1.version")
    [[ $(recorded "$1") != "$version" || ! -x $venv/bin/$program ]] || return 0
    say "installing $package $version"
    logged npm npm install --global --prefix "$venv" --no-audit --no-fund "$package@$version"
    echo "$version" >"$state/$1"
}

# The checkout's path counts because the install is editable.
fingerprint() {
    cat - "$root"/requirements/*.{in,lock} "$root/pyproject.toml" <<<"$root" | sha256sum
}

package_set='' dev=false harnesses=()
for argument in "$@"; do
    case $argument in
        --cpu | --gpu) package_set=${argument#--} ;;
        --dev) dev=true ;;
        --claude-code | --codex) harnesses+=("${argument#--}") ;;
        -h | --help) usage; exit ;;
        *) usage >&2; refuse "unknown option '$argument'." ;;
    esac
done

say "checking $venv"
check_platform
check_folder
((${#harnesses[@]} == 0)) || have npm || refuse "--${harnesses[0]} needs npm. Install Node.js, which brings it."

# An environment keeps its set. The two have different builds of torch, and what one leaves behind breaks the other.
installed_set=$(recorded set)
package_set=${package_set:-$installed_set}
[[ -z $installed_set || $installed_set == "$package_set" ]] ||
    refuse "$venv holds the $installed_set set. For the $package_set set, delete it or set MILES_VENV to a new folder."

stamp=$(fingerprint)
if [[ $(recorded packages) != "$stamp" ]]; then
    driver=''
    [[ $package_set == cpu ]] || driver=$(driver_version)
    if [[ -z $package_set ]]; then
        if [[ -n $driver ]]; then package_set=gpu; else package_set=cpu; fi
    fi
    [[ $package_set == cpu ]] || check_driver "$driver"
    check_disk "$package_set"
    [[ -x $venv/bin/pip ]] || create_venv
    mkdir -p "$state"
    # The nodes of a cluster may share this environment, and start together.
    exec 9>"$state/lock"
    flock 9 || say "cannot lock $state, so run only one setup at a time."
fi

if [[ $(recorded packages) != "$stamp" ]]; then
    rm -f "$state/packages" "$state/dev"
    echo "$package_set" >"$state/set"
    install_packages
    echo "$stamp" >"$state/packages"
fi

if $dev && [[ $(recorded dev) != "$stamp" ]]; then
    say "installing the test and lint tools"
    pip_install --no-warn-conflicts --requirement "$root/requirements/dev.in"
    # Off the import path, since transformers 5.19 would call its GPU kernels. Tests interpret them and build them.
    [[ $package_set == gpu ]] ||
        pip_install --no-deps --upgrade --target "$state/fla-core" "$(grep '^fla-core==' "$root/requirements/gpu.lock")"
    echo "$stamp" >"$state/dev"
fi

for harness in "${harnesses[@]}"; do install_harness "$harness"; done

say "the $package_set set is ready (${SECONDS} s). To use it: source $venv/bin/activate"
