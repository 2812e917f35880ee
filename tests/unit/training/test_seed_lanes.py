"""Assignment of seeds to vectorised batches."""

from plywise.training.seed_batches import Lane, assign_lane, select_batch


def test_lanes_depend_only_on_the_request_and_the_memory_capacity():
    # Half of 240 bytes holds three copies of four seeds of 10 bytes, so 9 seeds take 3 batches.
    lanes = [assign_lane(index, 9, 10, 240) for index in range(9)]
    assert lanes == [Lane(0, 3), Lane(1, 3), Lane(2, 3)] * 3
    assert select_batch(lanes) == [0, 1, 2]
    assert select_batch([Lane(1, 2), Lane(), Lane(1, 2), Lane(0, 2)]) == [0, 3]
