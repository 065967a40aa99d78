"""Google Cloud Storage: all that `Bucket` needs to know of it is in `service`."""
