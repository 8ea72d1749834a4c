"""Programs that tests run in processes of their own: devices, strategies and backends are fixed at start-up."""
