"""Conversations through a chat template, and the parts of the text that the loss covers."""
