"""The commands and their options. Errors become messages here, and this is the only exit."""
