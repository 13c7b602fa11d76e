"""The hook that plugins implement, under the entry-point group `ctrlkit`."""

from collections.abc import Callable

from pluggy import HookimplMarker, HookspecMarker

from ctrlkit.attributes.protocol import Attribute

hookspec = HookspecMarker("ctrlkit")
hookimpl = HookimplMarker("ctrlkit")


@hookspec
def register_attributes(register: Callable[[Attribute], None]) -> None:
    """Call `register(attribute)` once for each attribute that the plugin offers."""
