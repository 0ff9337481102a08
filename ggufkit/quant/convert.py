from ggufkit.quant.codec import Loss as Loss  # MOVED
from ggufkit.quant.codec import loss_between as loss_between  # MOVED
