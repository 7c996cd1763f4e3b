"""Names inputs and compares them with stored sources. May import `inputs` and `saeml_schema`."""
