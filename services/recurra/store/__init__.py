"""Model versions on disk: manifests, publishing and reading."""
