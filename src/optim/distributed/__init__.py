"""Parameters that are sharded over processes: DTensors, and flat shards."""
