"""The wire messages, generated from proto/lossd/v1 by scripts/generate."""
