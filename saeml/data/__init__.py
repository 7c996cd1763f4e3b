"""The bundled data files, and the reader of settings files."""
