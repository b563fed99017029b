"""Link tables: host arrays in, host arrays out; no GPU and no MPI."""
