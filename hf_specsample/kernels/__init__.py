"""CPU fast paths. Only `swap` may be imported without the `cpu` extra."""
