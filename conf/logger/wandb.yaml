# The other keys go to wandb.init, as in +logger.entity=my-team.
name: wandb
project: precisionwrap
mode: null   # online | offline; null is online if you are logged in
