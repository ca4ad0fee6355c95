"""One file, run to its verdict: launchers, the watchdog, resumes and retries."""
