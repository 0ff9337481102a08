"""Models as they lie in folders: finding them, their manifests and history, and preset files."""
