"""Remedies for a value that needs its graph and lost it, or that has one where none may go."""

from __future__ import annotations

from dataclasses import dataclass

from gradscope.remedies import Remedy


@dataclass(frozen=True)
class DetachUsed(Remedy):
    conversion: str  # the call that follows .detach()

    @property
    def help(self) -> str:
        return f"detach it first: `{self.name}.detach().{self.conversion}`"


@dataclass(frozen=True)
class NoGradForInference(Remedy):
    @property
    def help(self) -> str:
        return (
            "use torch.no_grad() in place of inference_mode for values that training uses later,"
            " or .clone() them outside it"
        )


@dataclass(frozen=True)
class KeepTensor(Remedy):
    """A term of the loss becomes a Python number."""

    conversion: str = ""  # such as ".item()"; empty where another function converts it

    @property
    def help(self) -> str:
        if self.conversion:
            return f"keep the tensor itself in the loss, and use {self.conversion} only for logging"
        return "this call turns tensors into Python numbers: use torch's functions, and torch.stack for a list"


@dataclass(frozen=True)
class RemoveDetach(Remedy):
    spelling: str = ".detach()"  # or ".data", or "Variable(...)"

    @property
    def help(self) -> str:
        if self.spelling == "Variable(...)":
            return "use the tensor itself: wrapping it starts a new graph"
        return f"remove the {self.spelling} from the value that should be trained"


@dataclass(frozen=True)
class StackTensors(Remedy):
    @property
    def help(self) -> str:
        return (
            "combine tensors with torch.stack or torch.cat, and convert them with .to();"
            " torch.tensor copies only the values"
        )


@dataclass(frozen=True)
class RsampleNormal(Remedy):
    """The call at the cause is `torch.normal`, whose derivative is zero."""

    @property
    def help(self) -> str:
        return "draw with `torch.distributions.Normal(mean, std).rsample()`, which passes the gradient on to both"


@dataclass(frozen=True)
class Rsample(Remedy):
    @property
    def help(self) -> str:
        return "draw with rsample(), or train through log_prob() where there is none"
