"""The model store: manifests, publishing and reading, in a folder or an S3 bucket."""
