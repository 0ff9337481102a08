from ggufkit.text.vocabulary import PRE_TOKENIZERS as SPLITTINGS  # noqa  # MOVED
