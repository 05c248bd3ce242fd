"""The optional packages, and the oldest release of each that gives right answers."""

from __future__ import annotations

from importlib.metadata import PackageNotFoundError, version

from packaging.version import Version

from ascendsim.configs.errors import InputError

# pyproject.toml declares the same floors. Older torch lacks redispatch_function, and older
# transformers cannot build some models on the meta device, and caches MLA's expanded keys.
OLDEST = {"torch": "2.13", "transformers": "5.20"}


def require(*packages: str) -> None:
    """pip checks an extra's bounds only if the extra is named, so they are checked here too."""
    for name in packages:
        try:
            found = version(name)
        except PackageNotFoundError:
            found = None
        if found is None or Version(Version(found).base_version) < Version(OLDEST[name]):
            state = "is not installed" if found is None else f"is {found} here"
            raise InputError(
                f"this needs {name} {OLDEST[name]} or later, which {state}. In ascendsim's folder, "
                "run: pip install '.[model]'"
            )
