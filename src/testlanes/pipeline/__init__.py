"""The stages, joined into what each command does."""
