from ggufkit.table.counting import count_ngrams as count_ngrams  # MOVED
