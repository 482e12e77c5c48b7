"""PEFT's folder of LoRA adapters: what each key of its config and each tensor's name means."""

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
# How the name of Transformers' class ends for each `task_type`.
TASKS = {
    "CAUSAL_LM": ("ForCausalLM", "LMHeadModel"),
    "SEQ_CLS": ("ForSequenceClassification",),
    "TOKEN_CLS": ("ForTokenClassification",),
    "QUESTION_ANS": ("ForQuestionAnswering",),
    "FEATURE_EXTRACTION": ("Model",),
}
# PEFT adds these to `modules_to_save` itself.
HEADS: dict[str | None, tuple[str, ...]] = {
    "SEQ_CLS": ("classifier", "score"),
    "TOKEN_CLS": ("classifier", "score"),
    "QUESTION_ANS": ("qa_outputs",),
}


def task_of(architecture: str) -> str | None:
    """PEFT's classes for tasks pass on `input_ids`, which a model of images does not take."""
    tasks = (task for task, endings in TASKS.items() if architecture.endswith(endings))
    return None if architecture.startswith("ViT") else next(tasks, None)
