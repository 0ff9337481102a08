from ggufkit.compression import decompress as decompress  # MOVED
from ggufkit.compression import zstd as zstd  # MOVED
