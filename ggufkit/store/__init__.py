"""Find models on a disk or a server, and read the manifests that are stored next to them."""
