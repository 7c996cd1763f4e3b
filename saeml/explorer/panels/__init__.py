"""The explorer's panels, with a module for each page. Importing a module registers its panels."""

from saeml.explorer.panels import (  # noqa: F401
    compare,
    feature,
    feature_lists,
    findings,
    home,
    search,
    segments,
    sentence,
    sql,
)
from saeml.explorer.panels.registry import PANELS

__all__ = ["PANELS"]
