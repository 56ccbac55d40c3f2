"""The only code that names DDP, FSDP1, FSDP2 or DTensor."""
