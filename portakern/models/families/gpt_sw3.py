"""GPT-SW3: GPT-2 for the Nordic languages."""

import dataclasses

from portakern.models.families import gpt2

FAMILY = dataclasses.replace(gpt2.FAMILY, model_type="gpt-sw3", gguf={})
