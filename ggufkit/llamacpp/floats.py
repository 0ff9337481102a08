from ggufkit.llamacpp.kinds import has_unknown_tensor_names  # MOVED
from ggufkit.llamacpp.kinds import is_adapter as is_adapter  # MOVED
from ggufkit.llamacpp.tensors import needs_float as needs_float  # MOVED

has_foreign_names = has_unknown_tensor_names  # MOVED
