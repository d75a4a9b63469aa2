"""Reading what people write in YAML, JSON or flags."""
