"""Reports progress as bars on stderr, or through a callback."""

from collections.abc import Callable

from tqdm import tqdm

_on_progress: Callable[[int], None] | None = None


def set_progress_callback(on_progress: Callable[[int], None] | None) -> None:
    """Make every later bar of this process call `on_progress(percent)` and print nothing."""
    global _on_progress
    _on_progress = on_progress


class _CallbackBar(tqdm):
    def display(self, *_: object, **__: object) -> None:
        if _on_progress and self.total:
            _on_progress(round(100 * self.n / self.total))


def create_progress_bar(
    enabled: bool | None, unit: str, total: int | None = None, delay: float = 0
) -> tqdm:
    """Create a bar that appears after `delay` seconds; `enabled=None` requires a terminal."""
    if _on_progress:
        return _CallbackBar(total=total, disable=enabled is False, leave=False, delay=delay)
    style = {"unit": unit, "unit_scale": True, "leave": False, "smoothing": 0.1}
    return tqdm(total=total, disable=None if enabled is None else not enabled, delay=delay, **style)
