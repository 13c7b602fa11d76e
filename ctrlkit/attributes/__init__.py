"""What can be measured: the protocol, plugins, checked access and the built-ins. No torch."""
