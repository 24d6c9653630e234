"""The stages that modify or drop each document independently of all others."""
