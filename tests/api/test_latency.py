"""A node states its latency under a prose key, which goes wherever the node goes."""

import pickle

import pytest

import recir

NODE = {"in": ["x"], "index": {"i": 1}, "inputs": ["x[i]"], "update": ["h[i] = x[i]"]}
NODE |= {"readout": "y[i] = h[i]"}


def stating(latency):
    return recir.compile(NODE | {"_latency": latency}, "reference").bind()


def test_checkpoints_and_pickles_keep_it(tmp_path):
    stating(3).save(tmp_path / "layer.safetensors")
    assert recir.load_checkpoint(tmp_path / "layer.safetensors")[0].latency == 3
    assert pickle.loads(pickle.dumps(stating(3))).latency == 3


@pytest.mark.parametrize("prose", ["about a second", -1, True, 2.5, [3, 0], [1, 2, 3]])
def test_other_prose_under_that_key_states_none(prose):
    assert stating(prose).latency == 0
