"""Checks that are too long for CI: every model, export, layout, compiler setting and signal."""
