"""Finds attributes through pluggy. A broken plugin is recorded, and harms no other."""

import logging
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import metadata
from typing import Any

import pluggy

from ctrlkit.attributes import builtin, hookspecs
from ctrlkit.attributes.gauge import Gauge
from ctrlkit.attributes.protocol import Attribute
from ctrlkit.errors import CtrlkitError, first_line

logger = logging.getLogger(__name__)


@dataclass
class Registry:
    gauges: dict[str, Gauge] = field(default_factory=dict)
    faults: dict[str, list[str]] = field(default_factory=dict)
    """By package. Every package that was loaded has an entry."""
    clashes: dict[str, str] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)

    @property
    def problems(self) -> list[str]:
        return [fault for faults in self.faults.values() for fault in faults]

    def load(self, plugin: Callable[[], Any], package: str, version: str) -> None:
        manager = pluggy.PluginManager("ctrlkit")
        manager.add_hookspecs(hookspecs)
        faults = self.faults.setdefault(package, [])
        try:
            # What a plugin prints must not land among a command's results.
            with redirect_stdout(sys.stderr):
                manager.register(plugin())
                manager.check_pending()
                register = partial(self._add, package=package, version=version)
                manager.hook.register_attributes(register=register)
        except (Exception, SystemExit) as error:
            faults.append(f"Plugin {package} failed to load ({first_line(error)}). Fix or uninstall it.")
            return
        if not manager.hook.register_attributes.get_hookimpls():
            faults.append(
                f"Plugin {package} has no hook. Point its entry point at a module with a "
                "`register_attributes` function marked @ctrlkit.hookimpl."
            )

    def _add(self, attribute: Attribute, package: str, version: str) -> None:
        try:
            gauge = Gauge(attribute, package, version)
        except CtrlkitError as error:
            self.faults[package].append(f"Plugin {package}: {error}")
            self.refused[str(getattr(attribute, "name", ""))] = self.faults[package][-1]
            return
        first = self.gauges.setdefault(gauge.name, gauge)
        if first is not gauge:
            self.clashes[gauge.name] = (
                f"Plugin {package} repeats the name '{gauge.name}' from {first.package}. "
                "Rename or uninstall it."
            )
            self.faults[package].append(self.clashes[gauge.name])

    def get(self, name: str) -> Gauge:
        if name not in self.gauges:
            unknown = (
                f"No attribute is named '{name}'. Installed: {', '.join(sorted(self.gauges))}. "
                "Choose one of these, or install the plugin that provides it."
            )
            raise CtrlkitError(self.refused.get(name) or "\n".join([unknown, *self.problems]))
        if name in self.clashes:
            # A built-in name always means the built-in. Between two plugins there is no right choice.
            if self.gauges[name].package != "ctrlkit":
                raise CtrlkitError(self.clashes[name])
            logger.warning(self.clashes[name])
        return self.gauges[name]


@cache
def installed() -> Registry:
    registry = Registry()
    registry.load(lambda: builtin, "ctrlkit", metadata.version("ctrlkit"))
    for entry in sorted(metadata.entry_points(group="ctrlkit"), key=lambda entry: entry.name):
        assert entry.dist is not None
        registry.load(entry.load, entry.dist.name, entry.dist.version)
    return registry


def get_gauges(
    attributes: Iterable[str | Attribute], settings: Mapping[str, Mapping[str, Any]] | None = None
) -> list[Gauge]:
    """Installed attributes by name, or objects that need no packaging, each with its settings."""
    gauges = [installed().get(each) if isinstance(each, str) else Gauge(each) for each in attributes]
    names, settings = [gauge.name for gauge in gauges], settings or {}
    for name in names:
        if names.count(name) > 1:
            raise CtrlkitError(f"The attribute '{name}' is given twice. Keep one.")
    for name in settings.keys() - set(names):
        raise CtrlkitError(f"There is a setting for '{name}', which isn't among the attributes. Remove it.")
    return [gauge.configured(settings.get(gauge.name, {})) for gauge in gauges]


def get_attribute(name: str) -> Attribute:
    """The installed attribute of this name."""
    return installed().get(name).attribute
