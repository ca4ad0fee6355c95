"""The folders that tests write into, and the disks that hold them."""
