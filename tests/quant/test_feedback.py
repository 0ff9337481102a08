from tests.quant.test_gptq import COVARIANCE as COVARIANCE  # MOVED
from tests.quant.test_gptq import WEIGHTS as WEIGHTS  # MOVED
