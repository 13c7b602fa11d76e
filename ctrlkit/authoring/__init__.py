"""Tools for plugin authors: a package to start from, and a test of the attribute contract."""

from ctrlkit.authoring.check import CheckReport, Finding, check_attribute, check_installed
from ctrlkit.authoring.scaffold import new_plugin

__all__ = ["CheckReport", "Finding", "check_attribute", "check_installed", "new_plugin"]
