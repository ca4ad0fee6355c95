"""One folder for each feature, with both its sides. `in_pytest` is the side that runs in pytest."""
