"""`transformers.Trainer` and its subclasses, such as trl's, under a policy: `wrap_trainer`."""
