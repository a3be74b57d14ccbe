"""The versions of installed packages."""


def installed_version(package: str = "mpt-toolkit") -> str:
    # Importing this takes longer than most commands take to parse their keys.
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
