"""TOML, environment and flags, turned into settings."""
