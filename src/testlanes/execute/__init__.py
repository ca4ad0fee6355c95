"""One unit in one slot: launchers, the watchdog, reaping and the verdict."""
