"""Renders query results as tables, files, token heatmaps and figures. May import `saeml_schema`."""
