"""Run a pytest suite whose tests crash, hang and leak: one process per file."""

from testlanes.mask import active_devices

__all__ = ["__version__", "active_devices"]
__version__ = "0.2.0"
