"""A packed base gives the bits of a model that holds the dequantised values."""

from functools import partial

import pytest

from tests.helpers import DISTRIBUTED, assert_identical, on_ranks
from tests.packed.models import adapted, train, twins

LAYOUTS = [("single", 1), *((backend, size) for backend in DISTRIBUTED for size in (1, 2, 3))]


@pytest.mark.sweep
@on_ranks(*LAYOUTS, model=["lora", "dora", "conv1d", "experts", "one block"], form=["nf4", "int8"])
def test_training_gives_the_bits_of_the_dequantised_model(backend, model, form):
    packed, plain = twins(backend, partial(adapted, model), form=form)
    assert_identical(train(packed), train(plain))
