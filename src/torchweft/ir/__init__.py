"""The loop IR. Nothing here imports torch."""
