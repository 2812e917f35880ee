"""The fast deep copy of environments."""

import copy
import pickle

import gymnasium
import numpy as np
from simulator_envs import LineWalkEnv

from plywise.envs.simulators.cloning import deep_copy


class CustomGetstateEnv(LineWalkEnv):
    def __getstate__(self):
        return {"position": None}


class SlottedEnv(LineWalkEnv):
    __slots__ = ("extra",)


def test_fast_copy_matches_deepcopy():
    env, slotted_env, shared_list = gymnasium.Wrapper(LineWalkEnv()), SlottedEnv(), [np.eye(2).T]
    slotted_env.extra = [1]
    env.parts = {
        "one": shared_list,
        "same": shared_list,
        "tuple": (1, shared_list),
        (1, 2): {3},
        "itself": env,
    }
    env.others = [
        CustomGetstateEnv(),
        slotted_env,
        np.array([shared_list, None], object),
        env.env.position,
        (1, 2.0),
    ]
    clone = deep_copy(env, {})
    # A pickle records object identity, so this also compares aliasing.
    assert pickle.dumps(clone) == pickle.dumps(copy.deepcopy(env))
    assert clone.parts["itself"] is clone and clone.others[0].position is None
    original_pickle = pickle.dumps(env)
    for mutable_list in (clone.parts["one"], clone.others[1].extra, clone.others[2][0]):
        mutable_list.append(0)
    clone.parts["one"][0] += 1
    clone.env.position += 1
    assert pickle.dumps(env) == original_pickle and clone.others[3] == 1
