"""The part of the doctor that runs inside the user's script.

It keeps three rules. It writes to no tensor and draws from no shared generator, so training keeps every
bit. It starts no collective, so it cannot hang a rank. And it judges nothing: that waits for all ranks' logs.
"""
