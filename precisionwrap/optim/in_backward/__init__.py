"""`update_in_backward`: updating each unit as soon as its gradients are final, so that they can be freed."""
