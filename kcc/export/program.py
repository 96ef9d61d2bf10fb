"""One artifact as the loader's `Program`. Each tuple here is a structure of `c/program.h`."""

from collections.abc import Iterator, Sequence

from kcc.export.expressions import Evaluator, fields_of
from kcc.export.members import DTYPE_CONSTANTS
from kcc.export.text import NONE, NULL, Code, literal, words
from kcc.expression import Expression, variables_of
from kcc.manifest import Launch, Manifest, Requirement, Route, Scalar, Size, TensorMap, TensorRule
from kcc.runtime.artifact import Artifact
from kcc.runtime.checks import element_bytes
from kcc.runtime.compatibility import least_capability, shared_bytes
from kcc.runtime.cuda import DATA_TYPE_OF_BYTES, SWIZZLE_OF_BYTES
from kcc.runtime.cuda_versions import ptxas_version

Record = tuple[object, ...]


def program(artifact: Artifact, name: str) -> Iterator[str]:
    """Defines `name`, and other things whose names start with it. The manifest has been vetted."""
    manifest, image, evaluate = artifact.manifest, Code(f"{name}_image"), Code(f"{name}_evaluate")
    tables = _Tables(manifest, name)
    kernels = [
        (
            *(each.symbol, each.threads, each.cluster_size, each.dynamic_shared_bytes),
            *(each.starts_early, shared_bytes(each)),
        )
        for each in manifest.kernels
    ]
    record = (
        *(manifest.target, least_capability(manifest.target), ptxas_version(manifest)),
        *(image, evaluate),
        *tables.array("Size", [tables.size(each) for each in manifest.sizes]),
        *tables.array("TensorRule", [tables.tensor(each) for each in manifest.tensors]),
        *tables.array("Kernel", kernels),
        *tables.array("Route", [tables.route(each) for each in manifest.routes]),
    )
    yield from tables.evaluator.function(evaluate)
    for (kind, rows), array in tables.arrays.items():
        yield f"static const {kind} {array}[] = {{\n{rows}}};\n"
    yield f"static const uint64_t {image}[] __attribute__((aligned(64))) = {{\n"
    yield from words(artifact.image)
    yield f"}};\nstatic const Program {name} = {literal(record)};\n"


class _Tables:
    def __init__(self, manifest: Manifest, name: str) -> None:
        self.evaluator = Evaluator(fields_of(manifest))
        self.arrays: dict[tuple[str, str], Code] = {}
        """Their names, by type and text. Each comes after those that it points to."""
        self._name, self._case = name, self.evaluator.case
        self._sizes = {size.name for size in manifest.sizes}
        self._tensors = {rule.name: index for index, rule in enumerate(manifest.tensors)}
        self._kernels = {kernel.symbol: index for index, kernel in enumerate(manifest.kernels)}

    def array(self, kind: str, records: Sequence[Record]) -> tuple[Code, int]:
        """A pointer and a count. C has no empty arrays."""
        if not records:
            return NULL, 0
        rows = "".join(f"    {literal(record)},\n" for record in records)
        unused = Code(f"{self._name}_{len(self.arrays)}")
        return self.arrays.setdefault((kind, rows), unused), len(records)

    def size(self, size: Size) -> Record:
        read_off = next(variables_of(size.value), "").partition(".")[0]
        limits = size.minimum, size.maximum, size.multiple
        return size.name, self._case(size.value), *limits, self._tensors.get(read_off, NONE)

    def tensor(self, rule: TensorRule) -> Record:
        names = rule.dtype, *rule.other_dtypes
        dtypes = [DTYPE_CONSTANTS[name] for name in names if name in DTYPE_CONSTANTS]
        return (
            *(rule.name, len(rule.shape), self._cases(rule.shape)),
            *(element_bytes(rule), rule.alignment_bytes),
            *(rule.written, rule.optional, bool(rule.packing), rule.strided, rule.squeezes),
            self._tensors.get(rule.may_be, NONE),
            *(dtypes or [Code("KCC_DTYPE_DEFAULT")], len(dtypes)),
        )

    def route(self, route: Route) -> Record:
        return (
            *self._cases([route.cost, route.workspace_bytes]),
            *self.array("Requirement", [self._requirement(each) for each in route.requirements]),
            *self.array("Launch", [self._launch(each) for each in route.launches]),
            route.matmul,
        )

    def _requirement(self, requirement: Requirement) -> Record:
        needs_only_sizes = self._sizes.issuperset(variables_of(requirement.holds))
        return self._case(requirement.holds), needs_only_sizes, requirement.message

    def _launch(self, launch: Launch) -> Record:
        arguments = self.array("Argument", [self._argument(each) for each in launch.arguments])
        return self._kernels[launch.symbol], self._cases(launch.grid), *arguments

    def _argument(self, argument: Scalar | TensorMap) -> Record:
        if isinstance(argument, Scalar):
            return NULL, argument.size_bytes, self._case(argument.value)
        record = (
            *self._cases([argument.when, argument.address, argument.fetches_ahead]),
            *(DATA_TYPE_OF_BYTES[argument.element_bytes], SWIZZLE_OF_BYTES[argument.swizzle_bytes]),
            *(8 * argument.element_bytes or 4, len(argument.box)),
            *map(self._cases, (argument.extents, argument.strides_bytes, argument.box)),
        )
        return self.array("TensorMap", [record])[0], 0, 0

    def _cases(self, expressions: Sequence[Expression]) -> list[int]:
        return [self._case(each) for each in expressions]
