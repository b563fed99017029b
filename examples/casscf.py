"""CASSCF on water, averaged over its two lowest singlets, beside PySCF's own solver.

Then its ground state on given strings, with the rotations among the active orbitals.

python examples/casscf.py
"""

from pyscf import gto, mcscf, scf

from fulqrum_gpu.interop.pyscf import FCISolver

molecule = gto.M(atom="O 0 0 0.12; H 0 0.76 -0.47; H 0 -0.76 -0.47", basis="6-31g", verbose=0)
field = scf.RHF(molecule).run()

for name in ("fulqrum_gpu", "pyscf"):
    mc = mcscf.CASSCF(field, 4, 4)
    if name == "fulqrum_gpu":
        mc.fcisolver = FCISolver(molecule)  # before fix_spin_ and state_average_, which wrap it
    mc.fix_spin_(ss=0).state_average_([0.5, 0.5]).run(conv_tol=1e-9)
    states = ", ".join(f"{energy:.6f}" for energy in mc.e_states)
    print(f"{name}: {mc.e_tot:.10f} (states {states}; converged {mc.converged})")

mc = mcscf.CASSCF(field, 4, 4)
mc.fcisolver = FCISolver(molecule, alpha_strs=["0011", "0110", "1001"])
mc.run(internal_rotation=True)
force = -mc.nuc_grad_method().kernel()[0, 2]
print(f"three strings: {mc.e_tot:.8f} (force on O {force:.5f}; converged: {mc.converged})")
