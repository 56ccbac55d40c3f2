"""What a policy means for each tensor of a model. It needs no process group and no weights."""
