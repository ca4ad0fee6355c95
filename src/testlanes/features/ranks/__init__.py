"""`--wrapper`: a checker or a launcher in front of each process, and the ranks that it starts."""
