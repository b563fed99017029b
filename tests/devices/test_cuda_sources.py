"""Every kernel compiles for every supported card; this needs no GPU."""

import ast
import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fulqrum_gpu.devices import cuda_launch, cuda_list, cuda_short_terms, cuda_short_vectors
from fulqrum_gpu.devices.cuda_arguments import diagonal_arguments
from fulqrum_gpu.devices.cuda_kernels import (
    best_form,
    compilation_units,
    parameter_names,
    short_form,
    short_units,
    source_text,
)
from fulqrum_gpu.devices.lists import Sides
from fulqrum_gpu.tables.diagonal import Diagonal

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")


def compile_for(source, capability):
    """The machine code, or the compiler's complaint."""
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    options = [b"--std=c++17", f"--gpu-architecture=sm_{capability}".encode()]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        return log.decode()
    cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    nvrtc.nvrtcDestroyProgram(program)
    return cubin


@pytest.mark.parametrize("capability", [75, 80, 90, 100])
def test_every_kernel_compiles(capability):
    """Variants differ in sizes and not in instructions, so one card takes them all."""
    form = best_form(capability)
    units = [(file, form, variant) for file, variant in compilation_units(form)]
    units += [(file, short_form(capability, "auto"), variant) for file, variant in short_units()]
    if capability != 90:
        units = list({unit[0]: unit for unit in units}.values())
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda unit: compile_for(source_text(*unit), capability), units)
        for unit, result in zip(units, results, strict=True):
            assert result[:4] == b"\x7fELF", f"{unit}: {result}"


def test_the_compiler_refuses_a_form_that_the_card_lacks():
    assert "sm_90" in compile_for(source_text("same_spin", "sm90"), 80)


@pytest.mark.parametrize(
    ("capability", "kernels", "expected"),
    [(70, "auto", None), (75, "auto", "sm75"), (89, "auto", "sm80"), (120, "auto", "sm90"),
     (90, "sm80", "sm80"), (90, "fma", "sm75")],
)  # fmt: skip
def test_the_form_of_cheap_products(capability, kernels, expected):
    assert short_form(capability, kernels) == expected


@pytest.mark.parametrize(
    ("modules", "form", "units"),
    [
        ([cuda_launch, cuda_list], "fma", compilation_units()),
        ([cuda_short_terms, cuda_short_vectors], "sm75", short_units()),
    ],
    ids=["FP64", "short"],
)
def test_every_launch_names_the_parameters_of_its_kernel(modules, form, units):
    """Each function of the modules fetches one kernel and launches it."""
    diagonal = set(diagonal_arguments(Diagonal(*np.zeros((4, 1, 1)))))
    launched = set()
    for function in ast.walk(ast.parse("\n".join(map(inspect.getsource, modules)))):
        if isinstance(function, ast.FunctionDef):
            calls = [node for node in ast.walk(function) if isinstance(node, ast.Call)]
            calls = {getattr(call.func, "attr", None): call for call in calls}
            if "launch" in calls:
                file, name = (argument.value for argument in calls["_kernel"].args[:2])
                given = {keyword.arg for keyword in calls["launch"].keywords}
                if None in given:
                    given = given - {None} | (set(Sides._fields) if file == "list" else diagonal)
                assert given == set(parameter_names(source_text(file, form), name)) - {"y0"}
                launched.add(name)
    sources = (source_text(file, form) for file, _ in units)
    assert len(launched) == sum(source.count("__global__") for source in set(sources))
