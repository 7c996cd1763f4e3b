"""Entry point of the `saedb` command. It owns the process, so it may tune garbage collection."""

import atexit
import gc


def run() -> None:
    # A small query's time is mostly imports, whose objects live until exit. Scanning them for
    # garbage, during import and again at exit, would add substantially to that time.
    gc.set_threshold(100_000)  # net allocations between collections
    atexit.register(gc.freeze)
    from saeml.cli import main

    main()


if __name__ == "__main__":
    run()
