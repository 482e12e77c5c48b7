"""CamemBERT: RoBERTa for French."""

from portakern.models.families import bert, roberta, xlm_roberta

FAMILY = bert.family("camembert", "Camembert", "roberta", xlm_roberta.read, roberta.HEAD)
