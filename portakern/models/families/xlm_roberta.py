"""XLM-R: RoBERTa for many languages."""

import functools

from portakern.models.families import bert, roberta

read = functools.partial(roberta.read, vocabulary_size=30522)
FAMILY = bert.family("xlm-roberta", "XLMRoberta", "roberta", read, roberta.HEAD)
