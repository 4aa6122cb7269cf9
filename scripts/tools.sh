# shellcheck shell=bash
# Sourced by the other scripts: says where the test tools live and installs the missing ones.
# They live outside the checkout, so that every clone shares them.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
tools=${XDG_CACHE_HOME:-$HOME/.cache}/larder-test
venv=$tools/venv
conda=$tools/conda

# conda's prefix comes last, since it also holds an openssl and a protoc of its own.
export PATH=$venv/bin:$PATH:/usr/sbin:$conda/bin
export PYTHONPATH=$root/tests:$root/examples${PYTHONPATH:+:$PYTHONPATH}
export AWS_EC2_METADATA_DISABLED=true

# Takes program=package pairs, and prints the packages whose program is not on PATH.
missing() {
    local pair
    for pair; do
        command -v "${pair%%=*}" >/dev/null || echo "${pair#*=}"
    done
}

install_from_debian() {
    local packages as_root=()
    mapfile -t packages < <(missing "$@")
    ((${#packages[@]})) || return 0
    if ! command -v apt-get >/dev/null; then
        echo "Not installed, so what needs them is skipped: ${packages[*]}"
        return
    fi
    echo "Installing from Debian: ${packages[*]}"
    ((EUID == 0)) || as_root=(sudo)
    # shellcheck disable=SC2016  # the inner shell expands these
    "${as_root[@]}" bash -euc '
        # Debian starts a server as it installs it, unless this hook says no.
        # A machine that has a hook of its own keeps it.
        hook=/usr/sbin/policy-rc.d
        if [ ! -e $hook ]; then
            trap "rm $hook" EXIT
            printf "#!/bin/sh\nexit 101\n" >$hook
            chmod +x $hook
        fi
        # Nor should it start at the next boot: only what was enabled before stays enabled.
        enabled() {
            systemctl list-unit-files --state=enabled --no-legend "memcached*" "mariadb*" \
                "nutcracker*" "prometheus*" 2>/dev/null | cut -d" " -f1 | sort
        }
        before=$(enabled)
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" >/dev/null
        comm -13 <(echo "$before") <(enabled) | xargs -r systemctl disable --quiet
    ' install "${packages[@]}"
}

install_from_conda_forge() {
    local packages verb=create
    mapfile -t packages < <(missing "$@")
    ((${#packages[@]})) || return 0
    if ! command -v micromamba >/dev/null; then
        echo "No micromamba, so going on without: ${packages[*]}"
        return
    fi
    echo "Installing from conda-forge into $conda: ${packages[*]}"
    [[ -d $conda/conda-meta ]] && verb=install
    micromamba "$verb" --quiet --yes --prefix "$conda" --override-channels --channel conda-forge "${packages[@]}"
}

install_python_packages() {
    local stamp
    stamp=$venv/installed-$(cat "$root"/{tests,examples/movies}/requirements.txt | cksum | cut -d' ' -f1)
    [[ ! -e $stamp ]] || return 0
    echo "Installing tests/requirements.txt into $venv"
    python3 -c 'import ensurepip' 2>/dev/null || install_from_debian "$venv/bin/pip=python3-venv"
    [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet --requirement "$root/tests/requirements.txt"
    rm -f "$venv"/installed-*
    touch "$stamp"
}

# MySQL and an S3 server, or their stand-ins.
install_origins() {
    install_from_debian mariadbd=mariadb-server
    install_from_conda_forge "$conda/bin/mysqld=mysql-server" minio=minio-server weed=seaweedfs
}

install_test_tools() {
    install_python_packages
    install_origins
    install_from_debian memcached=memcached memccapable=libmemcached-tools nutcracker=nutcracker \
        chromium=chromium promtool=prometheus faketime=faketime
    install_from_conda_forge "$conda/bin/docker-compose=docker-compose"
}
