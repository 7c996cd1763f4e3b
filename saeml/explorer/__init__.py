"""`saedb explore`: a web UI for browsing a store. It calls the public API and computes nothing.

The server returns a page's layout immediately, and the browser then requests each panel. A function
in `panels` renders the panel in a worker process, which is killed on cancellation or at a limit.

This package may import `saeml.api` and `saeml.operations`, but not `saeml.store` or `saeml.cli`.
"""
