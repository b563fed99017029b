import numpy as np
import pytest

from fulqrum_gpu.cli import plot


def test_each_curve_ends_at_its_final_residual(tmp_path, monkeypatch):
    figures = []
    figure = pytest.importorskip("matplotlib.figure").Figure
    monkeypatch.setattr(figure, "savefig", lambda self, *_, **__: figures.append(self))
    iterations = [{"matvecs": 3 + root, "root": root, "residual": 1e-4} for root in (0, 1)]
    final = 7, np.array([2e-6, 3e-6])
    plot.draw(str(tmp_path / "p.png"), iterations, 1e-5, (np.ones(2), np.ones(2)), final)
    ends = [line.get_xydata()[-1].tolist() for line in figures[0].axes[0].lines[:2]]
    assert ends == [[7, 2e-6], [7, 3e-6]]
