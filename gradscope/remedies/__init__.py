"""The changes that fix a fault. Each carries its operands and words its own `help`, and `fix` patches from the same."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass


@dataclass(frozen=True)
class Remedy(ABC):
    """A change to make at the cause of a finding."""

    name: str  # of the tensor, container, module or optimizer to change, as the script spells it; may be empty

    @property
    @abstractmethod
    def help(self) -> str:
        """The change in words, for a reader who will do exactly what they say."""

    def subject(self, otherwise: str = "the tensor") -> str:
        return f"`{self.name}`" if self.name else otherwise
