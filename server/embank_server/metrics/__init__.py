"""What a shard tells Prometheus. Training adds to plain numbers, and a scrape reads them."""
