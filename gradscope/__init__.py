"""A debugger for PyTorch's autograd. Importing it changes nothing, and does not import torch."""

__version__ = "0.1.0"
__all__ = ["Drawing", "Finding", "GradscopeError", "Run", "Site", "draw", "step", "watch"]

# Not taken from `typing`: under `python -m gradscope`, the user's folder can still shadow any import made here.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from gradscope.api.library import Drawing, Finding, Run, Site, draw, watch
    from gradscope.capture.handle import step
    from gradscope.errors import GradscopeError
else:

    def __getattr__(name):
        if name == "step":  # a training loop that calls it should not load the renderers
            from gradscope.capture import handle as home
        elif name in __all__:
            from gradscope.api import library as home
        elif name in ("load_ipython_extension", "unload_ipython_extension"):
            from gradscope.api.notebook import extension as home
        else:
            raise AttributeError(f"module 'gradscope' has no attribute {name!r}")
        return getattr(home, name)

    def __dir__():
        return [*__all__, "__version__"]
