"""Stubs for the classes of other projects that most of vLLM's classes derive from.

To ty, a class with an unknown base may have any attribute and take any argument. These make the
bases known, and leave the rest of their packages unknown.
"""

_REST = """\
from typing import Any, dataclass_transform
def __getattr__(name: str) -> Any: ...
"""

_MODULE_MEMBERS = """
    _apply _buffers _forward_hooks _forward_pre_hooks _load_from_state_dict _modules
    _non_persistent_buffers_set _parameters add_module apply bfloat16 buffers children compile cpu
    cuda double eval extra_repr float forward get_buffer get_parameter get_submodule half
    load_state_dict modules named_buffers named_children named_modules named_parameters parameters
    register_buffer register_forward_hook register_forward_pre_hook register_module
    register_parameter requires_grad_ set_submodule state_dict to to_empty train training type
"""
_MODEL_MEMBERS = """
    __pydantic_extra__ __pydantic_fields_set__ copy dict json model_config model_construct
    model_copy model_dump model_dump_json model_extra model_fields model_fields_set
    model_json_schema model_post_init model_rebuild model_validate model_validate_json
"""


def _untyped(names: str) -> str:
    return "".join(f"    {name}: Any\n" for name in names.split())


FILES = {
    "torch/__init__.pyi": f"from . import nn as nn\n{_REST}",
    "torch/nn/__init__.pyi": f"""{_REST}
class Module:
    def __init__(self, *args: Any, **kwargs: Any) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
{_untyped(_MODULE_MEMBERS)}""",
    "msgspec/__init__.pyi": f"""{_REST}
def field(*, default: Any = ..., default_factory: Any = ..., name: Any = ...) -> Any: ...
@dataclass_transform(field_specifiers=(field,))
class Struct:
    def __init_subclass__(cls, **options: Any) -> None: ...
{_untyped("__struct_config__ __struct_defaults__ __struct_fields__")}""",
    "pydantic/__init__.pyi": f"""{_REST}
def Field(default: Any = ..., *, default_factory: Any = ..., **options: Any) -> Any: ...
@dataclass_transform(kw_only_default=True, field_specifiers=(Field,))
class BaseModel:
    def __init_subclass__(cls, **options: Any) -> None: ...
{_untyped(_MODEL_MEMBERS)}""",
    "pydantic/fields.pyi": f"from . import Field as Field\n{_REST}",
    "pydantic/dataclasses.pyi": f"""{_REST}
from dataclasses import field
from typing import Callable, overload
from . import Field
@overload
@dataclass_transform(field_specifiers=(field, Field))
def dataclass[T](cls: type[T], /, **options: Any) -> type[T]: ...
@overload
def dataclass[T](*, kw_only: bool = ..., **options: Any) -> Callable[[type[T]], type[T]]: ...
""",
}
