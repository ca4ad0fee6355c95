"""`run-tests bisect`: finds the test or the import that changes another test's outcome."""
