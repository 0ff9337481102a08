from ggufkit.quant.formats import GPTQ_TYPES

FIELDS = [kind.name for kind in GPTQ_TYPES]  # OLD: formats.GPTQ_TYPES
