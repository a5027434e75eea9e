"""Lower a `Program` to a `Graph` with one mapper for each operator."""
