"""From settings and a listing to the plan: which files run, and what is left out."""
