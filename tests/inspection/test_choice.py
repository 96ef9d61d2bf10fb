"""`kcc inspect --shape`."""

import json
from dataclasses import replace

import pytest

import kcc
from kcc.dtypes import DTYPES
from kcc.errors import ArtifactError, LaunchError
from kcc.inspection.choice import call_variables, choose, resident_workgroups
from kcc.manifest import Requirement, Size
from kcc.runtime.artifact import pack_artifact, read_artifact
from kcc.runtime.checks import check_call, element_bytes
from kcc.runtime.op import Op
from kcc.sim import SimulatedDriver
from kcc.targets import TARGETS
from tests.support.artifacts import build
from tests.support.inspection_samples import save
from tests.support.paths import ROOT
from tests.support.runtime import samples
from tests.support.specs import EXPERTS, small

STORED = ROOT / "tests/stored/1"
SPECS = {
    "cluster": small("sm_90a", cluster=[2, 1]),
    "split": small("sm_90a", split_k=2, reduction="ordered"),
    "packed": small("sm_90a", "w4a16_int4", preshuffle=True),
    "experts": small("gfx942", **EXPERTS),
}


def tensors_for(manifest, shape):
    variables = call_variables(manifest, dict(zip("mnk", shape, strict=True)))
    tensors = {}
    for number, rule in enumerate(manifest.tensors, 1):
        axes = range(len(rule.shape))
        extents = tuple(variables[f"{rule.name}.shape{axis}"] for axis in axes)
        strides = (
            *(variables[f"{rule.name}.stride{axis}"] for axis in axes[:-1]),
            element_bytes(rule),
        )
        dtype = DTYPES[rule.dtype].array_name
        tensors[rule.name] = samples.tensor(number << 40, extents, strides, dtype)
    return tensors


@pytest.mark.parametrize("name", SPECS)
def test_it_is_what_a_call_launches(name):
    """The count of resident workgroups comes from the simulator, which works it out for itself."""
    artifact = build(SPECS[name])
    manifest, units = artifact.manifest, TARGETS[artifact.manifest.target].card.units
    functions = SimulatedDriver(manifest.target, units=units).load(artifact)
    resident = {symbol: each.resident_workgroups for symbol, each in functions.items()}
    for shape in (1, 128, 256), (300, 384, 1024), (9000, 4096, 512):
        driver = samples.RecordingDriver(manifest.target, resident)
        driver.units, tensors = units, tensors_for(manifest, shape)
        assert tuple(check_call(manifest, tensors)[size] for size in "mnk") == shape
        Op(artifact, driver)(**tensors)
        choice, first = choose(manifest, shape), driver.launches[0]
        assert [(each.kernel, list(each.grid)) for each in choice.launches] == [
            (each.symbol, each.grid) for each in driver.launches
        ]
        assert (choice.kernel, choice.workgroups) == (first.symbol, first.grid[0] * first.grid[1])


@pytest.mark.parametrize(
    ("cluster_size", "shared_kb", "expected"),
    [(1, 200, 132), (2, 200, 132), (8, 200, 120), (7, 200, 105), (7, 100, 224)],
)
def test_resident_workgroups_come_in_whole_clusters(cluster_size, shared_kb, expected):
    """A cluster of more than two lies within one group of units."""
    shared_bytes = 1000 * shared_kb
    kernel = samples.kernel("wide", cluster_size=cluster_size, dynamic_shared_bytes=shared_bytes)
    manifest = samples.manifest(kernels=(kernel,))
    assert resident_workgroups(manifest, TARGETS["sm_90a"]) == {"wide": expected}


@pytest.mark.parametrize(
    ("cost", "expected_us"), [(3300, 2.0), (-1, None), (2**62, None), (2**62 - 3, None)]
)
def test_only_cycles_become_a_time(cost, expected_us):
    manifest = samples.manifest(routes=(replace(samples.WIDE, cost=cost),))
    assert choose(manifest, (8, 8, 8)).estimated_us == expected_us


def test_refusals_are_the_loaders():
    short = replace(samples.WIDE, requirements=(Requirement(("le", "a.stride0", 64), "a is wide"),))
    manifest = samples.manifest(routes=(short,))
    assert choose(manifest, (8, 8, 32)).kernel == "wide"
    with pytest.raises(LaunchError, match="can serve this call: a is wide"):
        choose(manifest, (8, 8, 40))
    with pytest.raises(ArtifactError, match="sm_999, which this kcc does not know"):
        choose(samples.manifest(target="sm_999"), (8, 8, 8))


def test_a_split_counts_every_chunk_and_names_its_second_kernel(inspect, tools_run):
    status, output, errors = inspect(STORED / "linear.cubin", "--shape", "64x64x512")
    assert (status, errors, tools_run) == (0, "", [])
    assert "runs      kcc_bf16_64x16x64, 8 workgroups (4x2)\n" in output
    assert "then      kcc_bf16_64x16x64_reduce, 4 workgroups\n" in output
    assert "µs" in output and "timed only on an H100" in output


def test_the_choice_is_the_matmul_and_not_the_kernel_that_prepares_a(inspect, no_tools):
    path, shape = ROOT / "tests/stored/2/fused.cubin", ("--shape", "9x64x128")
    result = json.loads(inspect(path, *shape, "--json")[1])
    roles = {each["symbol"]: each["role"] for each in result["kernels"]}
    choice, (first, second) = result["choice"], result["choice"]["launches"]
    assert (roles[first["kernel"]], roles[second["kernel"]]) == ("preparation", "matmul")
    assert (choice["kernel"], choice["workgroups"]) == (second["kernel"], second["grid"][0])
    _, prepares, runs, *_ = inspect(path, *shape)[1].splitlines()
    assert prepares == "  prepares  kcc_bf16_prepare, 9 workgroups"
    assert runs.startswith(f"  runs      {choice['kernel']}, ")
    details = inspect(path, "--verbose")[1]
    assert "(prepares A)" in details and "prepares A for whichever matmul follows" in details


def test_json_gains_the_choice_and_keeps_the_rest(inspect):
    path = STORED / "linear.hsaco"
    report = json.loads(inspect(path, "--shape", "64x64x512", "--json")[1])
    choice = report.pop("choice")
    assert report == json.loads(inspect(path, "--json")[1])
    assert (choice["kernel"], choice["workgroups"], choice["units"]) == (
        "kcc_bf16_64x16x64",
        8,
        256,
    )
    assert 0.5 < choice["estimated_us"] < 20


@pytest.mark.parametrize("option", ["--verbose", "--isa", "--schedule"])
def test_it_follows_any_other_report(inspect, option):
    usual = inspect(STORED / "linear.hsaco", option)[1]
    output = inspect(STORED / "linear.hsaco", option, "--shape", "64x64x512")[1]
    assert output.startswith(usual) and "8 workgroups" in output.removeprefix(usual)


def test_a_tuned_kernel_has_no_estimate(inspect):
    path = kcc.compile(STORED / "tuned.toml", tuning=STORED / "tuned.tuning.toml")
    output = inspect(path, "--shape", "16x256x1024")[1]
    assert "runs      kcc_bf16_16x64x64_split2" in output and "estimate  none: tuned" in output
    rows = {line.split()[0]: line.split()[-1] for line in inspect(path)[1].splitlines() if line}
    assert rows["kcc_bf16_16x64x64_split2"] == "9-16"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["8x8x12"], 1, "linear cannot run 8x8x12: k = 12; k must be a multiple of 8"),
        (["0x8x8"], 2, "three positive sizes"),
        (["8x8x8", "--shape", "8x8x16"], 2, "one shape at a time"),
    ],
)
@pytest.mark.parametrize("name", ["linear.hsaco", "model.kcc"])
def test_bad_shapes(inspect, name, arguments, status, message):
    result = inspect(STORED / name, "--shape", *arguments)
    assert result[:2] == (status, "") and message in result[2]


@pytest.mark.parametrize("name", ["linear.hsaco", "model.kcc"])
def test_a_refusal_as_json_is_only_the_error(inspect, name):
    status, output, _ = inspect(STORED / name, "--shape", "8x8x12", "--json")
    assert status == 1 and "k must be a multiple of 8" in json.loads(output)["error"]


def test_another_compilers_file_has_no_choice(files, inspect):
    status, output, errors = inspect(files["foreign hsaco"], "--shape", "8x8x8")
    assert (status, output, "needs a kcc artifact" in errors) == (1, "", True)


@pytest.fixture
def uneven_bundle(tmp_path, files):
    """`up` takes any N, and `down` only 64."""
    stored = read_artifact(STORED / "linear.hsaco")
    m, n, k = stored.manifest.sizes
    narrow = replace(stored.manifest, sizes=(m, Size("n", n.value, 64, 64, 1), k))
    down = pack_artifact(files["foreign hsaco"].read_bytes(), narrow, stored.assembly)
    return save(tmp_path / "model.kcc", {("up", "gfx950"): stored.image, ("down", "gfx950"): down})


def test_a_bundle_says_which_entries_refuse(uneven_bundle, inspect):
    reason = "down cannot run 64x128x512: n = 128; n must be 64"
    for options in [], ["--verbose"]:
        status, output, _ = inspect(uneven_bundle, "--shape", "64x128x512", *options)
        assert (status, reason in output, "µs" in output) == (0, True, True)
    output = inspect(uneven_bundle, "--shape", "64x128x512", "--json")[1]
    down, up = json.loads(output)["artifacts"]
    assert (down["choice"], down["refusal"], up["choice"]["workgroups"]) == (None, reason, 16)
    assert inspect(uneven_bundle, "--shape", "64x128x512", "--name", "down")[0] == 1
