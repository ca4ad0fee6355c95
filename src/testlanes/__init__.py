"""Run a pytest suite whose tests crash, hang and leak: one process per file."""

__all__ = ["__version__", "active_devices"]
__version__ = "0.3.0"

# `typing` is not imported: until `cli.start` runs, Ctrl-C in any import prints a traceback.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from testlanes.mask import active_devices
else:

    def __getattr__(name: str) -> object:
        if name != "active_devices":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from testlanes.mask import active_devices

        return active_devices
