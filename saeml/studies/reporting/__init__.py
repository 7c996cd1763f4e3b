"""The HTML page, tables and figures of a study report. This package imports no study."""
