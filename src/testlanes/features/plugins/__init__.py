"""What the suite's plugins and conftests need of a run: their roles, and what is refused."""
