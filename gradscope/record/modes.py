"""Train mode and eval mode: the calls that switch them, and what ran in each."""

from __future__ import annotations

from msgspec import Struct

from gradscope.record.places import StackId


class EvalModeTraining(Struct, omit_defaults=True):
    """Weights were updated from a forward pass in eval mode, and an evaluation had run since the switch to it."""

    model: str  # the module on which eval() was called
    switched: StackId
    evaluated: StackId
    trained: StackId  # a layer's call in the pass that was backpropagated
    iteration: int
    layers: dict[str, str]  # those in eval mode that depend on it, and how: "dropout", "statistics" or "noise"
    trained_before: bool = False  # the same call had run in train mode
    has_fixed_parts: bool = False  # some layers were in eval mode before the switch
    was_in_train_mode: bool = False  # until the switch
    train_call: StackId | None = None  # the latest train() on the model before the switch
    partly_restored: bool = False  # train() was called on a part of the model after the evaluation


class TrainModePass(Struct, omit_defaults=True):
    """A forward pass in train mode, from which nothing was backpropagated."""

    layer: str  # the first that depends on the mode, or the first BatchNorm
    stack: StackId
    iteration: int
    moves_statistics: bool = False
    trained: StackId | None = None  # a call of the same layer that was backpropagated
    also_trained: tuple[StackId, ...] = ()  # further such calls
    scored: StackId | None = None  # where the output met a loss function, or was compared with other values
    predicted: StackId | None = None  # where the best class was picked from it
    feeds_training: bool = False  # something that derives from it entered a loss
    follows_train_call: bool = False  # train() was called since the last backward call
    has_fixed_parts: bool = False  # other layers of the model are in eval mode


class ActiveDropout(Struct, omit_defaults=True):
    """Dropout dropped values within a module that was in eval mode."""

    op: str
    stack: StackId
    module: str
    iteration: int
    switched: StackId | None = None  # the call of eval()
    is_unregistered_layer: bool = False  # an nn.Dropout that eval() did not reach, and no function call
