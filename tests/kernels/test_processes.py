"""What is settled once in a process: the instruction set, and where compiled code is kept."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from dotspec.kernels import isa
from tests.decoders.zoo import MODELS
from tests.fixtures.synthetic_gguf import QUANTS

LOWER = [each.name for each in isa.available() if each != isa.ISA]
WIDE = "avx512", "avx512vnni"  # slow to emulate
KERNEL_TESTS = [f"tests/kernels/test_{name}.py" for name in ("matmul", "attention", "recurrence", "elementwise")]
# One format for each path through the dot product: floats, 8 bits, 6 in halves, 5 and 4 with minimums, two tables.
DISTINCT = ("F16", "Q8_0", "Q6_K", "Q5_1", "Q4_K", "IQ4_NL", "IQ2_XS")
QUICK_EMULATIONS = ("avxvnni", "Q6_K"), ("neon", "Q6_K"), ("i8mm", "Q8_0")

COMPILE_AND_RUN = """
import numpy as np
from dotspec.kernels import compiler
compiler.on_compile = print
from dotspec.kernels.elementwise import rms_norm
from tests.kernels.running import compiled, run
x = np.full((1, 4), 3, np.float32)
assert np.allclose(run(compiled(), lambda tape, x: rms_norm(tape, x, np.ones(4, np.float32), 0), x), 1)
"""
FIRST_REPLY = """
import dotspec
from dotspec.decoders import MtpSpeculativeDecoder
from dotspec.kernels import compiler
decoder = MtpSpeculativeDecoder(dotspec.load("dotspec/data/fable-q8_0.gguf", threads=2).model)
sequence = decoder.start(list(range(40, 100)), ignore_eos=True)
loaded = set(compiler._loaded)
print(decoder.draft_and_verify(sequence, 3).drafted == 3, set(compiler._loaded) == loaded)
"""


def python(*arguments, **variables):
    environment = {name: value for name, value in (os.environ | variables).items() if value is not None}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def output(*arguments, **variables):
    done = python(*arguments, **variables)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("name", LOWER)
def test_the_kernels_on_a_lower_instruction_set(name):
    quick = DISTINCT if name == "avx2" else ("F16", "Q6_K", "Q5_1", "IQ4_NL")  # each takes seconds to compile
    others = " or ".join(f"[{quant}]" for quant in QUANTS if quant not in quick)
    output("-m", "pytest", "-xq", *KERNEL_TESTS, "-k", f"not ({others})", DOTSPEC_ISA=name)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOWER)
def test_every_format_and_family_on_a_lower_instruction_set(name):
    whole = "tests/kernels/test_whole_models.py", "tests/test_fable.py"
    output("-m", "pytest", "-xq", *KERNEL_TESTS, *whole, DOTSPEC_ISA=name)


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        pytest.param(name, quant, marks=[] if (name, quant) in QUICK_EMULATIONS else [pytest.mark.slow])
        for name in ("avxvnni", "neon", "i8mm", *WIDE)
        for quant in DISTINCT
    ],
)
def test_the_dot_products_of_other_cpus_in_emulation(name, quant):
    if "avx2" not in (each.name for each in isa.available()):
        pytest.skip("the emulation is written in AVX2")
    log = output("-m", "tests.kernels.emulate", name, "-xq", KERNEL_TESTS[0], "-k", f"[{quant}] and (twin or overflow)")
    own = {"avx512": "pmaddubs.w.512", "neon": "sdot", "i8mm": "sdot"}.get(name, "vpdpbusd")
    assert quant == "F16" or own in log.split("INSTRUCTIONS")[1]
    assert (name, quant) != ("i8mm", "Q8_0") or "smmla" in log


def test_no_kernel_is_left_to_compile_in_the_middle_of_the_first_reply():
    assert output("-c", FIRST_REPLY).split() == ["True", "True"]


def test_numba_may_be_told_to_compile_for_a_generic_cpu(tmp_path):
    assert "rms_norm" in output("-c", COMPILE_AND_RUN, NUMBA_CPU_NAME="generic", DOTSPEC_CACHE=str(tmp_path))


def test_an_instruction_set_that_the_cpu_lacks_is_refused():
    error = python("-c", "import dotspec; dotspec.load('fable')", DOTSPEC_ISA="mmx").stderr
    assert "DotspecError: DOTSPEC_ISA is 'mmx'" in error and "portable" in error


@pytest.mark.parametrize("everything", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "instruction"), [("neon", "sdot"), ("i8mm", "sdot"), ("avxvnni", "vpdpbusd"), ("avx512vnni", "vpdpbusd")]
)
def test_kernels_compile_for_other_cpus(zoo, name, instruction, everything):
    models = [zoo.path("llama", quant=quant) for quant in (QUANTS[:16] if everything else ("Q6_K", "IQ4_NL"))]
    models += [zoo.path(model) for model in MODELS if everything]
    listing = output("-m", "tests.kernels.cross_compile", name, "" if everything else "matmul", *models)
    kernels = dict(part.split("\n", 1) for part in listing.split("KERNEL ")[1:])
    quantized = [code for kernel, code in kernels.items() if any(quant in kernel for quant in QUANTS[3:])]
    assert len(quantized) >= 2 and all(instruction in code for code in quantized)
    assert ("zmm" in listing) == (name in WIDE)
    assert ("smmla" in listing) == (name == "i8mm")


def test_compiling_is_announced_once_and_a_damaged_cache_is_rebuilt(tmp_path):
    def compiled_kernels():
        return sorted(output("-c", COMPILE_AND_RUN, DOTSPEC_CACHE=str(tmp_path)).split())

    names = compiled_kernels()
    first, second = (path for path in tmp_path.rglob("*") if path.is_file())
    assert len(names) == 2 and compiled_kernels() == []
    first.write_bytes(first.read_bytes()[:100])
    second.write_bytes(second.read_bytes()[:-200] + bytes(199) + b"x")
    assert compiled_kernels() == names and compiled_kernels() == []


def test_cached_kernels_run_without_numba():
    program = "import sys, dotspec; dotspec.load('fable').generate('Mira', max_tokens=3); print('numba' in sys.modules)"
    output("-c", program)
    assert output("-c", program).split() == ["False"]


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert output("-c", COMPILE_AND_RUN, DOTSPEC_CACHE=str(tmp_path / "file"))


def test_the_numpy_backend_compiles_nothing(tmp_path):
    code = "import dotspec; print(dotspec.load('fable', backend='numpy').generate('Mira', max_tokens=3).tokens)"
    assert output("-c", code, DOTSPEC_CACHE=str(tmp_path)) and not list(tmp_path.iterdir())


WITH_WORKERS = """
from dotspec.kernels import compiler, elementwise, workers
from dotspec.kernels.kernel import start_compiling
compiler.on_compile = print
start_compiling([elementwise._rms_norm, elementwise._turns], 2)
first, second = workers.assigned["rms_norm"], workers.assigned["turns"]
second.kill()
print("needed", elementwise._rms_norm.address > 0, elementwise._turns.address > 0, first.wait())
"""


def test_workers_compile_ahead_and_what_one_does_not_deliver_is_compiled_here(tmp_path):
    lines = output("-c", WITH_WORKERS, DOTSPEC_CACHE=str(tmp_path)).splitlines()
    assert lines == ["rms_norm", "turns", "turns", "needed True True 0"]
