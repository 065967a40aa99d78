"""Amazon S3 and the stores that speak its protocol. `Bucket` sees only `service`."""
