"""What users call: `solve`, its results, and the operators under Fulqrum's names."""
