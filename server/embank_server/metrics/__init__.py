"""What a shard tells Prometheus: its calls, memory and disk, and each table's training.

Requests only add to plain counters. A scrape reads them and builds the metrics: the tables' in
`per_table`, and the rest in `collector`. `endpoint` is the HTTP server.
"""
