"""An engine as a torch module."""

from typing import TYPE_CHECKING, Any

from .attributes import StandsIn

if TYPE_CHECKING:
    from ..engine import Engine


class CompiledModule(StandsIn):
    """What kilnrt.compile gives. It has the engine's attributes, and the model's plain ones."""

    def __init__(self, engine: "Engine") -> None:
        super().__init__()
        self.engine = engine
        self.training = False

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.engine(*args, **(kwargs and self.without_defaults(kwargs)))

    def session(self) -> "CompiledModule":
        """The same model on the same weights, with state of its own."""
        other = CompiledModule(self.engine.session())
        for name in vars(self).keys() & {"_attributes", "_defaults", "device"}:
            setattr(other, name, vars(self)[name])
        return other

    def __getattr__(self, name: str) -> Any:
        engine = self.__dict__.get("engine")
        if not name.startswith("_") and hasattr(engine, name):
            return getattr(engine, name)
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        return repr(self.engine)
