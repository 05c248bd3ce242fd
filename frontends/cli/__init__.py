"""The command line."""

import gc


def start() -> None:
    """What the imports make lives to the end, and sweeping it would slow a short run by a fifth."""
    gc.disable()
    from ascendsim.cli.main import main

    gc.freeze()
    gc.enable()
    main()
