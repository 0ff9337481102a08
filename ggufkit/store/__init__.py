"""Finding models on a disk or a server, and reading the manifests that lie beside them."""
