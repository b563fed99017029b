"""Every kernel compiles for every supported card; this needs no GPU."""

import pytest

from fulqrum_gpu.devices.cuda_kernels import FORMS, best_form, compilation_units, source_text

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
    forms = FORMS if capability == 90 else [best_form(capability)]
    for form in forms:
        for file, variant in compilation_units(form):
            result = compile_for(source_text(file, form, variant), capability)
            assert result[:4] == b"\x7fELF", f"{file}, {form}: {result}"


def test_the_compiler_refuses_a_form_that_the_card_lacks():
    assert "sm_90" in compile_for(source_text("same_spin", "sm90"), 80)
