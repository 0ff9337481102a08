from ggufkit.reports.quality import model_card as model_card  # MOVED
