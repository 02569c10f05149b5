#!/usr/bin/env bash
# Installs the Debian packages that some tests use, as root or with a sudo that needs no password. Otherwise it says
# what to install, and those tests are skipped.
set -euo pipefail

readonly PACKAGES=(
    bubblewrap podman runc              # agents' sandboxes
    slirp4netns uidmap                  # Podman for an ordinary user
    chromium fonts-dejavu-core          # the report
    iproute2                            # several hosts on one machine
    munge slurm-client slurmctld slurmd # `miles submit`
    shellcheck
    ca-certificates g++ libnuma1 python3-dev python3-pip python3-venv # scripts/setup.sh, on a bare Debian 12
)

# invoke-rc.d obeys the policy file, so that no package starts a daemon. Tests start their own.
# Another release may lack one of the packages, which must not cost the others.
# shellcheck disable=SC2016
readonly INSTALL='
policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
    trap "rm $policy" EXIT
    printf "#!/bin/sh\nexit 101\n" >$policy && chmod +x $policy
fi
install() { DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@"; }
apt-get update -qq
install "$@" || for package; do install "$package"; done'

say() { echo "test: $*" >&2; }

find_missing() {
    local package
    missing=()
    for package in "${PACKAGES[@]}"; do
        [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>&1) == installed ]] || missing+=("$package")
    done
}

if ! command -v apt-get >/dev/null; then
    say "tests that lack a program are skipped. They use what Debian calls ${PACKAGES[*]}"
    exit
fi

find_missing
as_root=()
[[ $(id -u) == 0 ]] || as_root=(sudo --non-interactive)
if ((${#missing[@]})) && "${as_root[@]}" true 2>/dev/null; then
    log=$(mktemp --tmpdir test-packages-XXXXXX.log)
    say "installing ${missing[*]}; apt's output goes to $log"
    "${as_root[@]}" sh -c "$INSTALL" install "${missing[@]}" >"$log" 2>&1 || true
    find_missing
fi
((${#missing[@]} == 0)) || say "some tests will be skipped. To run them: sudo apt-get install ${missing[*]}"
