import numpy as np
import pytest

from ggufkit.quant.cholesky import inverse_of


@pytest.mark.parametrize(("columns", "rank"), [(32, 32), (352, 400), (1024, 3)])
def test_the_inverse_is_numpys_even_for_nearly_dependent_columns_of_any_scale(columns, rank):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rank, columns)) * np.exp(2 * rng.standard_normal(columns))
    covariance = x.T @ x
    damped = covariance + 0.3 * np.diag(covariance.diagonal())
    scales = np.outer(*2 * [np.sqrt(damped.diagonal())])
    found = inverse_of(damped.astype(np.float32))
    assert found.dtype == np.float32
    assert np.allclose(found * scales, np.linalg.inv(damped) * scales, atol=1e-3)
