"""The machine's devices: finding them, locking them against other runs, and checking them."""
