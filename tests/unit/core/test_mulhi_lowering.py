import jax
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

from plywise.core.mulhi_lowering import lower_mulhi


@pytest.mark.parametrize("dtype", [np.uint32, np.int32, np.uint8])
def test_lowering_gives_the_high_half_of_the_product(dtype):
    primitive, limits = Primitive("mulhi_under_test"), np.iinfo(dtype)
    primitive.def_abstract_eval(lambda _, right: right)
    mlir.register_lowering(primitive, lower_mulhi)
    values = [limits.min, 1, 77, limits.max]

    result = jax.jit(primitive.bind)(dtype(limits.max), np.array(values, dtype))

    assert result.dtype == dtype
    assert result.tolist() == [limits.max * value >> limits.bits for value in values]
