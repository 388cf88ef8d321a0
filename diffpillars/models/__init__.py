"""The published systems, each in its own folder, and what they share."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["base", "catalog"])
