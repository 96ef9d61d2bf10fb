"""What any kernel is written in, a matmul or not: a target, a builder and the parameters."""

from collections.abc import Iterable

from kcc.ir import Builder
from kcc.lower.plan import Parameter
from kcc.targets import Target


class Scope:
    def __init__(self, target: Target, parameters: Iterable[Parameter]) -> None:
        self.target, self.build = target, Builder()
        self.parameters = {
            each.name: self.build.parameter(each.name, each.type, each.box) for each in parameters
        }

    def start_after_previous_kernel(self, allow_next: bool = True) -> None:
        """Code before this point may overlap the stream's previous kernel. With `allow_next`, the
        next kernel may in turn start while the rest of this one runs."""
        if self.target.dependent_launch:
            self.build.emit("grid.wait_for_previous")
            if allow_next:
                self.build.emit("grid.allow_next")

    def start_between_kernels(self) -> None:
        """For a short kernel before a matmul. It lets that one start at once, and so fetch weights
        as soon as a unit has room. The matmul's own wait covers the kernels before this one too."""
        if self.target.dependent_launch:
            self.build.emit("grid.allow_next")
        self.start_after_previous_kernel(allow_next=False)
