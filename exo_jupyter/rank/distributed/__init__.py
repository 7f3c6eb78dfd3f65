"""How the ranks of one job compute together: transports, pipeline and tensor parallelism."""
