"""CASSCF on given strings: rotations among the active orbitals, gradients, and refusals."""

import io

import numpy as np
import pytest

pytest.importorskip("pyscf")
from interop.pyscf_cases import close, field, one_thread  # noqa: F401
from pyscf import fci, mcscf, mrpt

from fulqrum_gpu.interop.pyscf import FCISolver

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
SINGLES = [3, 5, 6, 9, 10]  # all strings of two electrons in four orbitals but one


def chain(stretch=0.0, **options):
    return field(f"H 0 0 0; H 0 0 0.9; H 0 0 2.1; H 0 0 {3.1 + stretch}", **options)


def on_strings(mean_field, method=mcscf.CASSCF, strings=SINGLES):
    mc = method(mean_field, 4, 4)
    return mc.set(fcisolver=FCISolver(mean_field.mol, alpha_strs=strings, build_threads=1))


def rotating(mc):
    return mc.set(internal_rotation=True)


@pytest.mark.parametrize(
    ("options", "change", "driver"),
    [
        ({}, lambda mc: mc, "mc1step"),
        ({"symmetry": True}, lambda mc: mc, "mc2step"),
        ({}, lambda mc: mc.state_average_([0.5, 0.5]), "mc1step"),
    ],
)
def test_gradients_equal_finite_differences(options, change, driver):
    mc = change(rotating(on_strings(chain(**options)))).set(conv_tol_grad=1e-7)
    getattr(mc, driver)()
    assert mc.converged and np.linalg.norm(mc.get_grad()) < 1e-7
    gradient, scanner, step = mc.nuc_grad_method().kernel(), mc.as_scanner(), 1e-3
    scanner.conv_tol_grad = 1e-6
    longer, shorter = (chain(sign * step, **options).mol for sign in (1, -1))
    distance = (longer.atom_coords() - shorter.atom_coords())[3, 2]
    close(gradient[3, 2], (scanner(longer) - scanner(shorter)) / distance, 1e-6)


def test_it_converges_in_a_few_iterations():
    """PySCF's own steps do not, in so many."""
    plain = on_strings(chain()).run()
    mc = on_strings(chain()).run(internal_rotation=True, max_cycle_macro=8)
    assert mc.converged and np.linalg.norm(mc.get_grad()) < 1e-6
    assert mcscf.CASSCF(chain(), 4, 4).run().e_tot < mc.e_tot < plain.e_tot
    assert mc.fcisolver.conv_tol_residual is None
    close(mc.nuc_grad_method().as_scanner()(mc.mol)[0], mc.e_tot, 1e-8)  # without a warning


def test_wrong_gradients_warn():
    impure = rotating(on_strings(chain(), strings=[3, 5, 9, 10])).fix_spin_(ss=0)
    for cause, mc in {
        "have not all been optimised": on_strings(chain()),
        "internal_rotation = True": on_strings(chain(), mcscf.CASCI),
        "has not converged": rotating(on_strings(chain())).set(max_cycle_macro=1),
        "penalty of fix_spin_": impure,
    }.items():
        mc.kernel()
        with pytest.warns(RuntimeWarning, match=cause):
            mc.nuc_grad_method().kernel()
    pure = rotating(on_strings(chain(), strings=[3, 5, 6])).fix_spin_(ss=0).run()
    close(pure.nuc_grad_method().kernel().sum(axis=0), 0, 1e-8)


def test_the_log_tells_of_the_rotations():
    for prepare, told in ((lambda mc: mc, True), (rotating, False)):
        mc = prepare(on_strings(chain())).run(stdout=io.StringIO(), verbose=3, max_cycle_macro=1)
        assert ("internal_rotation = True" in mc.stdout.getvalue()) == told


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("NEVPT2", lambda mc: mrpt.NEVPT(mc).kernel()),
        ("NEVPT2", lambda mc: mrpt.NEVPT(mc).run(canonicalized=True)),
        ("natorb", lambda mc: mc.cas_natorb()),
        ("natorb", lambda mc: mc.run(natorb=True, callback=pytest.fail)),
        ("newton", lambda mc: mc.newton().run()),
        ("mcscf.spin_square", mcscf.spin_square),
        ("pyscf.fci.spin_op.spin_square0", lambda mc: fci.spin_op.spin_square0(mc.ci, 4, 4)),
        ("make_rdm123", lambda mc: mc.fcisolver.make_rdm123(mc.ci, 4, 4)),
        (
            "the nuclear gradient of one state",
            lambda mc: mc.state_average_([0.5, 0.5]).run().nuc_grad_method().kernel(state=1),
        ),
    ],
)
def test_refusals_name_what_was_called(name, call):
    with pytest.raises(ValueError, match=f"^{name}.* needs the full CI space"):
        call(on_strings(chain()).run(max_cycle_macro=1))


def test_strings_that_are_all_there_are_refuse_nothing():
    mc = on_strings(chain(), mcscf.CASCI, [*SINGLES, 12]).run(natorb=True)
    close(mrpt.NEVPT(mc).kernel(), mrpt.NEVPT(mcscf.CASCI(chain(), 4, 4).run()).kernel(), 1e-8)
