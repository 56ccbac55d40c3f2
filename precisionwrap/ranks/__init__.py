"""The processes of a job: their groups, their devices, and how they start and end."""
