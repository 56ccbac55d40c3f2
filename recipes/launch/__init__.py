"""From the command line to running ranks: Hydra, `nproc`, the dry run, and each rank's start and end."""
