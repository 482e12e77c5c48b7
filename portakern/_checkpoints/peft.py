"""PEFT's folder of LoRA adapters: what each key of its config and each tensor's name means."""

import collections
import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

from portakern._checkpoints.gguf.container import is_gguf
from portakern._checkpoints.hub import WEIGHTS
from portakern._checkpoints.safetensors import Tensor, open_file
from portakern._checkpoints.settings import Settings
from portakern._checkpoints.source import Source, decode_text, parse_json, read_bytes
from portakern._checkpoints.tokenizer.files import DEFINITION

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
# How the name of Transformers' class ends for each `task_type`. Qwen3.5 with vision is not among
# them: for CAUSAL_LM, PEFT would build only its language model, whose modules have other names.
TASKS = {
    "CAUSAL_LM": ("ForCausalLM", "LMHeadModel", "Gemma3ForConditionalGeneration"),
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

_HONOURED = (
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "ensure_weight_tying", "trainable_token_indices"),
)
# These change no logit, or only do together with a key or an initialisation that is refused.
_IDLE = (
    *("peft_version", "auto_mapping", "inference_mode", "runtime_config", "merge_weights"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
)
# Those that leave the base weights as they are.
_INITIALISATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_OF_PEFT = re.compile("^(use|init|target)_|lora|_config$")
_TIED_HEADS = ("lm_head", "proj_out", ".decoder")
_UPDATE = re.compile(
    r"(.+?)(?:\.token_adapter)?\.(lora_(?:embedding_)?[AB]|trainable_tokens_delta)"
    r"(?:\.default)?(?:\.weight)?"
)
_WRAPPERS = re.compile(
    r"\.(base_layer|token_adapter|original_module|modules_to_save(\.default)?)(?=\.)"
)


def task_of(architecture: str) -> str | None:
    """PEFT's classes for tasks pass on `input_ids`, which a model of images does not take."""
    tasks = (task for task, endings in TASKS.items() if architecture.endswith(endings))
    return None if architecture.startswith("ViT") else next(tasks, None)


@dataclasses.dataclass(frozen=True)
class Location:
    """Where a model's weights are, and any adapter for them."""

    base: str | os.PathLike[str]
    revision: str | None
    adapter: Source | None = None

    def tokenizer(self) -> tuple[str | os.PathLike[str], str | None]:
        """A source and its revision. An adapter's own tokenizer has the tokens that it added."""
        if self.adapter and self.adapter.find_optional(DEFINITION, beside=[TENSORS]):
            repository = self.adapter.repository
            return self.adapter.name, repository.revision if repository else None
        return self.base, self.revision


def locate(
    source: str | os.PathLike[str],
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
) -> Location:
    """As in Transformers, `source` may hold an adapter, which then applies."""
    folder = None if is_gguf(source) else Source(source, revision)
    path = None
    if folder and folder.find("config.json", CONFIG):
        path = folder.find_optional(CONFIG, beside=WEIGHTS)
    if folder is None or path is None:
        return Location(source, revision, None if adapter is None else Source(adapter))
    if adapter is not None and not path.samefile(Source(adapter).require(CONFIG)):
        raise ValueError(
            f"{source} has an adapter of its own, so it cannot take adapter={adapter}. Load it "
            "alone, call pk.nnx.merge_lora and export it, or give the base that it names."
        )
    if folder.repository is None and folder.find("config.json"):
        return Location(source, revision, folder)
    config = _read_config(path)
    base = config.expect(
        "base_model_name_or_path", None, lambda x: x and isinstance(x, str), "the base's name"
    )
    try:
        is_on_hub = not is_gguf(base) and Source(base).repository is not None
    except OSError as error:
        raise FileNotFoundError(
            f"{path} names a base that is not there: {error} Give the base as the source, and "
            "this as the adapter."
        ) from None
    return Location(base, config.get("revision") if is_on_hub else None, folder)


@dataclasses.dataclass(frozen=True)
class Adapter:
    """A folder whose tensors are not yet read. They have the names of Transformers' modules.

    Attributes:
      updates: for each module, its tensors by their kinds, such as "lora_A".
      copies: the tensors of `modules_to_save`, which only that module uses.
      overwritten: tensors that are written over the base's, and so reach any that is tied to one.
    """

    config: Settings
    updates: Mapping[str, Mapping[str, Tensor]]
    copies: Mapping[str, Tensor]
    overwritten: Mapping[str, Tensor]

    def is_copied(self, name: str) -> bool:
        """Whether a tensor lies in one of `modules_to_save`."""
        return any(f".{module}." in f".{name}" for module in self._names("modules_to_save"))

    def scale(self, module: str, rank: int) -> float:
        """Of the product of a module's factors, which the config must agree with."""
        if key := self._key_that_excludes(module):
            raise self.config.error(f"{key} leaves out {module}, but {TENSORS} adapts it.")
        ranks, key = self._setting("r", "rank_pattern", module)
        if (wanted := ranks.count(key, rank)) != rank:
            raise ranks.error(f"{key} is {wanted}, but the factors of {module} have rank {rank}.")
        alphas, key = self._setting("lora_alpha", "alpha_pattern", module)
        divisor = math.sqrt(rank) if self.config.flag("use_rslora") else rank
        return alphas.number(key, 8, above=0) / divisor

    def trained_tokens(self, module: str) -> tuple[int, ...]:
        """The rows of a table that its "trainable_tokens_delta" replaces."""
        if not isinstance(self.config.get(key := "trainable_token_indices"), dict):
            return self.config.integers(key)
        tables = self.config.section(key)
        return next((tables.integers(x) for x in tables.values if _ends(module, x)), ())

    def _setting(self, key: str, exceptions: str, module: str) -> tuple[Settings, str]:
        patterns = self.config.section(exceptions)
        for pattern in patterns.values:
            if self._match(exceptions, pattern, module, r"(.*\.)?({})"):
                return patterns, pattern
        return self.config, key

    def _key_that_excludes(self, module: str) -> str | None:
        targets = self.config.get("target_modules", "all-linear")
        if self._selects("exclude_modules", module):
            return "exclude_modules"
        if module.endswith(_TIED_HEADS) and self.config.flag("ensure_weight_tying"):
            return None  # It has the embedding's factors.
        if targets != "all-linear" and not self._selects("target_modules", module):
            return "target_modules"
        layers = self.config.integers("layers_to_transform")
        if not layers or isinstance(targets, str) or module in targets:
            return None
        lists = self.config.get("layers_pattern") or "[^.]*"
        pattern = lists if isinstance(lists, str) else "|".join(self._names("layers_pattern"))
        found = self._match("layers_pattern", pattern, module, r"(?:.*?\.)??(?:{})\.(?P<n>\d+)\..*")
        return None if found and int(found["n"]) in layers else "layers_to_transform"

    def _selects(self, key: str, module: str) -> bool:
        if isinstance(pattern := self.config.get(key), str):
            return bool(self._match(key, pattern, module))
        return any(_ends(module, name) for name in self._names(key))

    def _match(self, key: str, pattern: str, module: str, form: str = "{}") -> re.Match[str] | None:
        try:
            return re.fullmatch(form.format(pattern), module)
        except re.error as error:
            raise self.config.error(f"{key}: {pattern!r:.200} is not a pattern: {error}.") from None

    def _names(self, key: str) -> list[str]:
        def is_valid(names: object) -> bool:
            return isinstance(names, list) and all(isinstance(name, str) for name in names)

        return list(self.config.expect(key, [], is_valid, "a list of names"))


def _read_config(path: Path) -> Settings:
    """People edit it by hand, to name the base on their own disk."""
    return Settings(path, parse_json(decode_text(read_bytes(path), path), path))


def _ends(module: str, name: str) -> bool:
    return f".{module}".endswith(f".{name}")


def open_adapter(folder: Source, files: contextlib.ExitStack) -> Adapter:
    """The tensors can be read until `files` is closed."""
    config = _read_config(folder.require(CONFIG))
    config.one_of("peft_type", "LORA", ["LORA"])
    config.one_of("bias", "none", ["none", "all", "lora_only"])
    # PEFT keeps adding variants of LoRA, each switched on by a flag, a list or a config. Other
    # texts and numbers are people's notes, or settings of a variant that is off.
    for key in (key for key in config.values if key not in (*_HONOURED, *_IDLE)):
        if type(config.get(key)) not in (str, int, float) or _OF_PEFT.search(key):
            config.refuse(key)
    if (start := str(config.get("init_lora_weights", True)).lower()) not in _INITIALISATIONS:
        raise config.error(
            f"init_lora_weights is {start:.50}, which may have changed the base weights. Have PEFT "
            "convert the adapter to a plain one, with path_initial_model_for_weight_conversion."
        )
    if (path := folder.find(TENSORS)) is None:
        raise FileNotFoundError(
            f"{folder.name} has no {TENSORS}. Pickled weights such as adapter_model.bin are never "
            "read."
        )
    if not (tensors := open_file(path, files)):
        raise ValueError(f"{path} holds no tensors.")
    updates: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    copies: dict[str, Tensor] = {}
    overwritten: dict[str, Tensor] = {}
    adapter = Adapter(config, updates, copies, overwritten)
    for stored, tensor in tensors.items():
        if found := _UPDATE.fullmatch(name := stored.removeprefix(PREFIX)):
            updates[found[1]][found[2]] = tensor
        else:
            is_copy = adapter.is_copied(name) and ".original_module." not in name
            (copies if is_copy else overwritten)[_WRAPPERS.sub("", name)] = tensor
    return adapter
