"""`push`: mirrors a store to a directory, an S3 prefix or a dataset repository of the Hub."""
