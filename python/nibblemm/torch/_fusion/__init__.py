"""`fuse`. docs/fusion.md says how its parts work together."""
