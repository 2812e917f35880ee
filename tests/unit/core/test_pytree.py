"""Loading pytrees from named arrays."""

import numpy as np

from plywise.core.pytree import unflatten_from_arrays


def test_loading_casts_to_the_template_but_never_truncates_a_fraction():
    arrays = {"state/baseline": np.array(0.5, np.float32), "state/count": np.array(3, np.int64)}
    loaded_state = unflatten_from_arrays(
        "state", arrays, {"baseline": np.int32(0), "count": np.int32(0)}
    )
    assert loaded_state == {"baseline": 0.5, "count": 3} and loaded_state["count"].dtype == np.int32
