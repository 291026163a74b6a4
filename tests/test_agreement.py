import agreement
import numpy as np
import pytest

from recir.engine import sequences

pytestmark = pytest.mark.filterwarnings("ignore::recir.RecirWarning")


@pytest.mark.parametrize("seed", range(60))
def test_kernels_agree_with_the_reference_and_each_other(seed):
    agreement.check_against_reference(seed)


@pytest.mark.parametrize("seed", range(15))
def test_rounding_nodes_are_close_to_the_reference(seed):
    agreement.check_rounding_against_reference(seed)


@pytest.mark.parametrize("seed", range(100, 140))
def test_no_schedule_chunking_batch_or_thread_count_changes_a_bit(seed, monkeypatch):
    monkeypatch.setattr(sequences, "_WORTH_A_THREAD", 1)
    agreement.check_across_schedules(seed)


def test_the_comparison_tells_zeros_apart():
    with pytest.raises(AssertionError):
        agreement.same_bits(np.float32([0.0]), np.float32([-0.0]))
