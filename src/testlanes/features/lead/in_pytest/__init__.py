"""The lead's own session, and what makes a test process its worker."""
