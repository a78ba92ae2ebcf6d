#!/usr/bin/env bash
# Mounts the head's durable disk, the device given as $1. Only a blank disk is formatted.
set -euo pipefail

for _ in $(seq 60); do [ -e "$1" ] || sleep 2; done
# So that a reboot mounts it too. With nofail, a machine without the disk still boots.
grep -qF " /var/lib/raytrain " /etc/fstab ||
  echo "$1 /var/lib/raytrain auto defaults,nofail 0 2" | sudo tee -a /etc/fstab >/dev/null
mountpoint --quiet /var/lib/raytrain && exit
signatures=$(sudo wipefs --no-act "$1")
[ -n "$signatures" ] || sudo mkfs.ext4 -q "$1"
sudo mkdir -p /var/lib/raytrain
sudo mount "$1" /var/lib/raytrain
sudo chown "$USER" /var/lib/raytrain
