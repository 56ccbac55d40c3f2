"""Long context: one sequence over several ranks, and attention that needs no dense mask.

The ranks of a *context group* pass the same whole batch. transformers' own code makes embeddings, positions and
rotary tables at full length. Then, as in DeepSpeed-Ulysses (arXiv:2309.14509):

    blocks      each rank takes a *slice* of the tokens                              split.py
    attention   the ranks *trade* slices of all heads for all tokens of some heads   attention.py, trade.py
                and attend in *pieces*, such as one for each packed document         pieces.py, masks.py
    decoder     the slices are *joined* again, so whatever reads them next is right  outputs.py
    head, loss  with labels in training, each rank takes its slice once more         split.py

Every rank gets the whole loss. A join's backward adds up the ranks' gradients, and the backend's average over all
ranks undoes that, so nothing is scaled anywhere.

`interface.py` is where transformers calls us. `probe.py` finds out whether a model can be split at all.
"""
