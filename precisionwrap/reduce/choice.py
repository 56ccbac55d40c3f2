"""Which reducer a policy asks for."""

from precisionwrap.policy import Policy
from precisionwrap.ranks.group import Group
from precisionwrap.reduce.interface import Reducer
from precisionwrap.reduce.native import NativeReducer
from precisionwrap.reduce.ordered import OrderedReducer


def reducer_for(policy: Policy, group: Group) -> Reducer:
    return (OrderedReducer if policy.reproducible else NativeReducer)(policy, group)
