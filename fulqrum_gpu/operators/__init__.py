"""H, S^2 and density matrices between stored vectors, and the plan that lays them out."""
