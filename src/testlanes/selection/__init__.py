"""Which files run: filters, the pre-scan, shards, and the proof of partitions."""
