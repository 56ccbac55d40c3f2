"""The doctor and `compare`. Private: the command line and the files that it writes are the interface.

startup/, watch/   run inside the user's script, and only write down what they see
records, run       what one rank wrote, and all ranks joined
checks/            findings from a run
trace, compare     what is stored of a run, and where two of them part
pages/             the text and HTML that people read
launch             starts the script, and puts the above in order
"""
