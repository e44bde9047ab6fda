"""What every group of settings shares: how one is declared, and how a bad value is reported."""

from collections.abc import Iterator
from dataclasses import dataclass
from os.path import expanduser
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from plait.errors import UserError, did_you_mean


def _as_list(value: Any) -> Any:
    return (
        [value] if isinstance(value, str | int | float) or hasattr(value, "__fspath__") else value
    )


def _as_text(value: Any) -> Any:
    return str(value) if hasattr(value, "__fspath__") else value


_Text = Annotated[str, BeforeValidator(_as_text)]
PathText = Annotated[_Text, AfterValidator(expanduser)]  # no shell does it for a YAML file
TextList = Annotated[list[_Text], BeforeValidator(_as_list)]
PathList = Annotated[list[PathText], BeforeValidator(_as_list)]
OneOrMore = BeforeValidator(_as_list)


@dataclass(frozen=True)
class Role:
    defines_run: bool
    needs: tuple[str, *tuple[Any, ...]] | None


def setting(
    default: Any,
    help: str,
    *,
    defines_run: bool = True,
    needs: tuple[str, *tuple[Any, ...]] | None = None,
    **limits: Any,
) -> Any:
    """Declare a flag.

    `defines_run`: it changes the result, so a resumed run must keep its value.
    `needs`: (flag, values...) without one of which it has no effect; the user is then told.
    `limits`: pydantic's bounds, such as `ge=1`.
    """
    field = Field(default, description=help, **limits)
    field.metadata.append(Role(defines_run, needs))
    return field


def role_of(field: FieldInfo) -> Role:
    return next(item for item in field.metadata if isinstance(item, Role))


def spell(value: Any) -> str:
    """A value as it is typed on the command line."""
    if isinstance(value, list | tuple):
        return " ".join(map(spell, value)) or "none"
    return str(value).lower() if isinstance(value, bool | None) else str(value)


class Settings(BaseModel):
    """A group of flags. A command's settings inherit from the groups that it takes."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        defer_build=True,
    )
    topic: ClassVar[str]  # the group's heading in --help

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            problems = (self._describe(problem) for problem in error.errors())
            raise UserError("\n".join(dict.fromkeys(problems))) from None

    @classmethod
    def _describe(cls, problem: Any) -> str:
        message = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return str(message)
        name = problem["loc"][0]
        if problem["type"] == "missing":
            return f"--{name} is required: {cls.model_fields[name].description}"
        if problem["type"] == "extra_forbidden":
            return f"Unknown flag --{name}.{did_you_mean(name, cls.model_fields, '--')}"
        if problem["type"].startswith("bool"):
            message = "expected true or false"
        return (
            f"--{name} {spell(problem['input'])}: {message.replace('Input should be', 'expected')}"
        )

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some settings changed."""
        return type(self)(**(self.model_dump(exclude_unset=True) | changes))

    def notices(self) -> Iterator[str]:
        """One line for each flag that was changed and has no effect."""
        for name, field in type(self).model_fields.items():
            needs = role_of(field).needs
            changed = getattr(self, name) != field.default
            if changed and needs and getattr(self, needs[0], needs[1]) not in needs[1:]:
                yield f"--{name} has no effect without --{needs[0]} {spell(needs[1])}."

    def run_definition(self) -> dict[str, Any]:
        """The settings that change the result, as JSON values."""
        fields = type(self).model_fields
        names = {name for name, field in fields.items() if role_of(field).defines_run}
        return self.model_dump(mode="json", include=names)
