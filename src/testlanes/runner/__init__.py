"""A run: the dispatcher, its ledgers and its scheduler, and what is made of their results."""
