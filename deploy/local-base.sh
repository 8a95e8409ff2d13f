#!/bin/sh
# Make a base image without a container registry: Debian and its Python, from the package
# mirror that this host uses, trusting the authorities that this host trusts.
# Needs a Debian host, root and debootstrap.   Usage: local-base.sh [TAG]
set -eu

tag=${1:-fmfl-base:local}
suite=$(. /etc/os-release && echo "$VERSION_CODENAME")
apt-get update -qq || true  # a third party's source may fail; only Debian's own matters
# shellcheck disable=SC2016  # apt fills these in, not the shell
mirror=$(apt-get indextargets --format '$(REPO_URI)' "Origin: Debian" "Codename: $suite" | head -n 1)
: "${mirror:?apt knows no Debian mirror}"

root=$(mktemp -d)
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"
debootstrap --variant=minbase --include=ca-certificates,python3,python3-venv \
    "$suite" "$root" "$mirror" >/dev/null
rm -rf "$root"/var/cache/apt/archives/*.deb

# Python's packages bring their own list of authorities unless they are pointed at the system's.
authorities=/etc/ssl/certs/ca-certificates.crt
cp -RL /usr/local/share/ca-certificates "$root/usr/local/share/"
chroot "$root" update-ca-certificates >/dev/null
tar -C "$root" -c . | docker import \
    --change "ENV SSL_CERT_FILE=$authorities REQUESTS_CA_BUNDLE=$authorities" - "$tag"
