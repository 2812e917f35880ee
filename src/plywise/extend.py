"""The public API for implementing a custom algorithm."""

from plywise.agents.options import LearningOptions
from plywise.core.agent import AgentState, BaseAgent, Decision, Learned, Sampling, Schedule
from plywise.core.options import option
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.replay.windows import Windows

__all__ = [
    "AgentState",
    "BaseAgent",
    "Decision",
    "Learned",
    "LearningOptions",
    "Sampling",
    "Schedule",
    "Spec",
    "Transition",
    "Windows",
    "option",
]
