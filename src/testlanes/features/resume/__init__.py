"""`--resume`: what a run keeps on disk as it goes, and what the next may carry over from it."""
