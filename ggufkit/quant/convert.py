from ggufkit.quant.codec import Loss as Loss  # noqa  # MOVED
from ggufkit.quant.codec import NotFiniteError as NotFiniteError  # MOVED
from ggufkit.quant.codec import SLICE as SLICE  # MOVED
from ggufkit.quant.codec import convert_rows as convert_rows  # MOVED
from ggufkit.quant.codec import encode_measured as encode_measured  # MOVED
from ggufkit.quant.codec import loss_between as loss_between  # MOVED
from ggufkit.quant.codec import require_finite as require_finite  # MOVED
from ggufkit.quant.codec import surely_in_range as surely_in_range  # MOVED
