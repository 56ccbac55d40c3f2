"""The run's folder and its logs."""
