"""The installed version. Finding it scans the installed packages, so import this module only where needed."""

from importlib.metadata import version

__version__ = version("mmreg")
