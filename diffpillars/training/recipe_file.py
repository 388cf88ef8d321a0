"""A run's recipe as a YAML file, which people read and edit, and which `train` takes back."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
import yaml

from diffpillars.files import atomic, check_version, read_text, reading, unused
from diffpillars.io.migrations.models import migrate_config
from diffpillars.io.weights import FORMAT_VERSION, is_packaged, rebuilt
from diffpillars.models.base import Model
from diffpillars.models.catalog import model_class
from diffpillars.models.recipe import Recipe, TrainConfig
from diffpillars.runtime.seeding import preserving_random_state
from diffpillars.training.checkpoint import flattened

SUFFIXES = ".yaml", ".yml"


class _RecipeFile(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    format_version: int  # as in a weights file
    kind: str = msgspec.field(name="class")
    module: str | None = None  # of a class that is not this package's
    options: dict[str, Any] = {}
    training: dict[str, Any] = {}
    model: Any = None


class _Dumper(yaml.SafeDumper):
    """Writes each list on one line."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: Any = None) -> Any:
        return super().represent_sequence(tag, sequence, flow_style=True)


def recipe_text(recipe: Recipe, kind: type, options: dict[str, Any]) -> str:
    """The file for a recipe whose model is of this class, with some of `train`'s options."""
    content = _RecipeFile(
        format_version=FORMAT_VERSION,
        kind=kind.__name__,
        module=None if is_packaged(kind) else kind.__module__,
        options=options,
        training=_plain(recipe.training),
        model=recipe.model.config if isinstance(recipe.model, Model) else recipe.model,
    )
    return _dumped(_plain(content))


def write_recipe(path: Path, text: str) -> None:
    """Writes the file. One that a person wrote there, with comments perhaps, gets another name."""
    with atomic(path) as partial:
        partial.write_text(text, "utf-8")
        if is_handwritten(path):
            path.rename(unused(path))


def is_handwritten(path: Path) -> bool:
    """Whether the file exists, and is not in the form that `recipe_text` gives."""
    if not path.exists():
        return False
    text = read_text(path, "replace")
    try:
        return text != _dumped(yaml.safe_load(text))
    except yaml.YAMLError:
        return True


def recorded_start(path: Path) -> dict[str, Any]:
    """The options in a file that gave a run its first weights, if it can be read."""
    with suppress(OSError, ValueError, yaml.YAMLError, msgspec.MsgspecError):
        options = msgspec.convert(yaml.safe_load(read_text(path)), _RecipeFile).options
        return {name: options[name] for name in ("init", "imagenet") if name in options}
    return {}


def read_recipe(path: Path, option_types: dict[str, Any]) -> tuple[Recipe, dict[str, Any]]:
    """A file's recipe, and its options of `train`, which must have these names and types."""
    with reading(path, "recipe", yaml.YAMLError):
        content = msgspec.convert(yaml.safe_load(read_text(path)), _RecipeFile)
        check_version(content.format_version, FORMAT_VERSION)
        options = {}
        for name, value in content.options.items():
            if name not in option_types:
                raise ValueError(f"there is no option {name}: it takes {', '.join(option_types)}")
            options[name] = _converted(value, option_types[name], f"options.{name}")
        training = _converted(content.training, TrainConfig, "training")
        kind = model_class(content.kind, content.module)
        fields = migrate_config(kind, content.model, content.format_version)
        config = _converted(fields, kind.schema, "model")
        if config is not None and "schema" in vars(kind):
            return Recipe(config, training), options
        with preserving_random_state():  # no config leads to this class, so it is built now
            torch.default_generator.manual_seed(training.seed)
            return Recipe(rebuilt(kind, _plain(config)), training), options


def _converted(value: Any, kind: Any, section: str) -> Any:
    """The value as this type. A field that the type lacks is an error, as it may be misspelled."""
    try:
        converted = msgspec.convert(value, kind, strict=False, dec_hook=lambda to, text: to(text))
    except msgspec.ValidationError as error:
        raise ValueError(f"{section}: {error}") from error
    known = flattened(_plain(converted), section)
    for name in flattened(value, section):
        if not any(f"{other}.".startswith(f"{name}.") for other in known):
            raise ValueError(f"there is no option {name}")
    return converted


def _plain(value: Any) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=str))


def _dumped(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
